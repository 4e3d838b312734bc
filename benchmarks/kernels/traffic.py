"""The table of registers and spills, from NVRTC, and of memory traffic, from the simulator."""

from collections.abc import Iterable, Sequence

from benchmarks.kernels.audit import ARCHITECTURES, FEATURES, Audit, audit, share_used
from benchmarks.timing import print_heading, print_row
from graphdsl.compiler.plan import Plan

COLUMNS = (
    *("Launches", "Registers", "Spills, bytes", "Main loops", *FEATURES, "Divisions"),
    *("Conflicts, main loop", "Conflicts, elsewhere", "Fetched bytes used", "Without L1"),
    *("Loads", "Copies", "Stores"),
)
LEGEND = """
Registers (the most) and spills (the sum) are NVRTC's, for sm_80 / sm_90.
A main loop is a contraction's loop over K or attention's over keys, with the copies that prime it.
HMMA to LDS.128 count the main loops whose machine code has that instruction on both architectures.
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
        sum(x.kernel.kind in ("contract", "attention") for x in audits),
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


def table(plans: Iterable[tuple[str, str, Plan]], sample: int, *, each: bool, misses: bool) -> None:
    """Print a row for each network and precision, and with `each` for every kernel."""
    found = []
    print_heading("Network", "Precision", *COLUMNS)
    for title, precision, plan in plans:
        audits = audit(plan, sample)
        print_row(title, precision, *cells(audits))
        for one in audits:
            if each:
                print_row(_name(one), precision, *cells([one]))
            found += [f"- {title}, {precision}, kernel {_name(one)}: {x}" for x in one.misses()]
    print(LEGEND.format(sample=sample))
    if misses:
        print("", *found, sep="\n")
