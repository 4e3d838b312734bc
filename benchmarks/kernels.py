"""Tabulates the samples' CUDA kernels, from NVRTC and the simulator's counters. Needs no GPU."""

import argparse
import sys
from collections.abc import Sequence

import graphdsl as dml
from benchmarks.audit import ARCHITECTURES, FEATURES, Audit, audit, share_used
from benchmarks.networks import SEEDED
from benchmarks.timing import print_heading, print_row

PRECISIONS = ("float16", "tf32", "float32")
COLUMNS = (
    *("Launches", "Registers", "Spills, bytes", "Main loops", *FEATURES, "Divisions"),
    *("Conflicts, main loop", "Conflicts, elsewhere", "Fetched bytes used", "Without L1"),
    *("Loads", "Copies", "Stores"),
)
LEGEND = """
Nothing here ran on a GPU. The kernels are those of one run, planned for an H100.
Registers (the most) and spills (the sum) are NVRTC's, for sm_80 / sm_90.
A main loop is a contraction's loop over K, with the copies that prime it. HMMA to LDS.128 count
the main loops whose machine code has that instruction on both architectures.
Divisions are the launches that divide an integer by a run-time value: in a main loop / elsewhere.
The rest is simulated from the source's accesses, which NVRTC may yet merge, narrow or hoist, in
{sample} blocks of each launch, scaled to its grid.
Conflicts are a share of shared memory's wavefronts.
Bytes used are a share of the 32-byte sectors that loads and copies fetch. A block's plain loads
fetch a sector once, as from an L1 cache that never evicts; without L1, each request fetches anew.
Loads, copies and stores give each kind's share of bytes used, and its sectors per request."""


def cells(audits: Sequence[Audit]) -> list[object]:
    codes = [[x.machine_codes[architecture] for x in audits] for architecture in ARCHITECTURES]
    divisions = (sum(bool(x.divisions(main_loop=y)) for x in audits) for y in (True, False))
    return [
        len(audits),
        " / ".join(str(max(code.registers for code in some)) for some in codes),
        " / ".join(str(sum(code.spilled_bytes for code in some)) for some in codes),
        sum(x.is_contraction for x in audits),
        *(sum(x.has(feature) for x in audits) for feature in FEATURES),
        " / ".join(map(str, divisions)),
        *(_conflicts(audits, main_loop) for main_loop in (True, False)),
        *(_percent(share_used(audits, "load", "copy_async", cached=x)) for x in (True, False)),
        *(_requests(audits, access) for access in ("load", "copy_async", "store")),
    ]


def _conflicts(audits: Sequence[Audit], main_loop: bool) -> str:
    conflicts, wavefronts = (
        sum(x.estimate(x.shared_sites(main_loop=main_loop), name) for x in audits)
        for name in ("conflicts", "wavefronts")
    )
    # So that a few conflicts are never rounded to none.
    return f"{100 * conflicts / wavefronts:.2g}%" if conflicts else "none"


def _requests(audits: Sequence[Audit], access: str) -> str:
    sectors, requests = (
        sum(x.estimate(x.global_sites(access), name) for x in audits)
        for name in ("sectors", "requests")
    )
    return f"{_percent(share_used(audits, access))}, {sectors / requests:.1f}" if requests else "-"


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _name(one: Audit) -> str:
    return f"{one.number} {one.counts.launch.function.text.entry}"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.kernels", description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=SEEDED, default=list(SEEDED))
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--sample", type=int, default=4, help="blocks to simulate of each launch")
    parser.add_argument("--each", action="store_true", help="add a row for every kernel")
    parser.add_argument("--misses", action="store_true", help="list the lines that fall short")
    options = parser.parse_args(argv)
    sample, misses = max(options.sample, 1), []
    print_heading("Network", "Precision", *COLUMNS)
    try:
        for network in (SEEDED[name] for name in options.networks):
            builder = network.builder("reference", options.batch)
            for precision in options.precisions:
                audits = audit(builder, precision, sample)
                print_row(network.title, precision, *cells(audits))
                for one in audits:
                    if options.each:
                        print_row(_name(one), precision, *cells([one]))
                    subject = f"{network.title}, {precision}, kernel {_name(one)}"
                    misses += [f"- {subject}: {miss}" for miss in one.misses()]
    except dml.GraphDSLError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    print(LEGEND.format(sample=sample))
    if options.misses:
        print("", *misses, sep="\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
