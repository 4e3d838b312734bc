"""CostData: what a run costs, as a whole, by kernel and by operator."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from graphdsl.backends.interface import Rates
from graphdsl.display.charts import Bar, Picture, cost_page, roofline_chart, time_chart
from graphdsl.display.markup import amount, plain
from graphdsl.errors import ArgumentError
from graphdsl.files import as_path, json_format, saving
from graphdsl.graph.arguments import as_bool, as_integer

_WIDEST_NAMES = 60


@dataclass(frozen=True)
class KernelCost:
    """The cost of one kernel in a run. In a loop, that is the sum over its launches."""

    name: str
    operators: tuple[str, ...]
    time_ms: float
    flops: int
    bytes: int


@dataclass(frozen=True)
class OperatorCost:
    name: str
    kind: str
    time_ms: float
    flops: int
    """Twice the multiply-adds of its convolutions and matrix products."""
    other_operations: int
    """The rest of its arithmetic."""


@dataclass(frozen=True, repr=False)
class CostData:
    """The cost of a run, from `CostModel`. It prints as a table, and is a chart in a notebook."""

    device: str
    method: str
    """How the times were obtained."""
    sizes: Mapping[str, int]
    kernels: Sequence[KernelCost]
    operators: Sequence[OperatorCost]
    """The operators' costs, in the order of `builder.operators`."""
    memory: Mapping[str, int]
    """The bytes of the "arena", the "weights", the "inputs", the "outputs" and any "state"."""
    _whole_ms: float | None
    _rates: Rates | None

    @property
    def flops(self) -> int:
        return sum(operator.flops for operator in self.operators)

    @property
    def bytes(self) -> int:
        """The traffic of a run, if each kernel moved each element that it touches once."""
        return sum(kernel.bytes for kernel in self.kernels)

    def get_whole_time_ms(self) -> float:
        if self._whole_ms is None:
            raise ArgumentError('nothing was timed, as "time" was not in fetch_cost_list')
        return self._whole_ms

    def get_op_time_ms(self, op_id: int | str) -> float:
        """Return an operator's time, by its name or its position in `builder.operators`.

        An operator that is not computed in a run takes 0.
        """
        self.get_whole_time_ms()
        if isinstance(op_id, str):
            found = [x for x in self.operators if x.name == op_id]
        else:
            found = list(self.operators[as_integer(op_id, "an operator's position", 0) :])
        if not found:
            raise ArgumentError(f"there is no operator {op_id!r} among {len(self.operators)}")
        return found[0].time_ms

    def get_peak_memory_bytes(self) -> int:
        return sum(self.memory.values())

    def to_dict(self) -> dict[str, Any]:
        """Return every figure, as JSON values."""
        return {
            "device": self.device,
            "method": self.method,
            "sizes": dict(self.sizes),
            "time_ms": self._whole_ms,
            "flops": self.flops,
            "bytes": self.bytes,
            "peak_memory_bytes": self.get_peak_memory_bytes(),
            "memory": dict(self.memory),
            "kernels": [asdict(x) | {"operators": list(x.operators)} for x in self.kernels],
            "operators": [asdict(x) for x in self.operators],
        }

    def plot(self) -> Picture:
        """Chart the time by kernel. The chart shows in a notebook, and `save(path)` writes SVG."""
        self.get_whole_time_ms()
        return time_chart(self._bars(), self._title())

    def plot_roofline(self) -> Picture:
        """Chart each kernel's speed against its FLOPs per byte, under the device's peak rates."""
        self.get_whole_time_ms()
        if self._rates is None:
            raise ArgumentError(f"no roofline describes times from {self.device}")
        limits = self._rates.flops_per_second, self._rates.bytes_per_second
        return roofline_chart(self._bars(), self._title(), *limits)

    def save_trace(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the kernels end to end, as a trace for chrome://tracing or Perfetto.

        An earlier trace is replaced. Any other file is replaced only with `overwrite`.
        """
        self.get_whole_time_ms()
        track = {"pid": 0, "tid": 0}
        events = [{**track, "ph": "M", "name": "process_name", "args": {"name": self._title()}}]
        start = 0.0
        for kernel in self.kernels:
            span = {"ph": "X", "ts": start, "dur": 1000 * kernel.time_ms}
            events.append({**track, **span, "name": kernel.name, "args": asdict(kernel)})
            start += 1000 * kernel.time_ms
        target = as_path(path, "the trace's file")
        kind = json_format("a trace", "traceEvents")
        with saving(target, kind, overwrite=as_bool(overwrite, "overwrite")) as file:
            file.write(json.dumps({"traceEvents": events}).encode())

    def __repr__(self) -> str:
        total = sum(kernel.time_ms for kernel in self.kernels)
        rows = [("Kernel", "ms", "Share", "FLOPs", "Bytes", "Operators")]
        for x in self.kernels:
            timing = (f"{x.time_ms:.3f}", f"{x.time_ms / total:.1%}") if total else ("-", "-")
            figures = amount(x.flops, ""), amount(x.bytes, "")
            rows.append((_cell(x.name), *timing, *figures, _cell(", ".join(x.operators))))
        name, *widths, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = (
            "  ".join([first.ljust(name), *map(str.rjust, cells, widths), last]).rstrip()
            for first, *cells, last in rows
        )
        return "\n".join([self._title(), self._summary(), "", *lines])

    def _repr_html_(self) -> str | None:
        if self._whole_ms is None:
            return None
        return cost_page(self._bars(), self._title(), self._summary())

    def _title(self) -> str:
        sizes = "".join(f", {name} = {size}" for name, size in self.sizes.items())
        return f"{self.device}{sizes}: {self.method}"

    def _summary(self) -> str:
        time = "" if self._whole_ms is None else f"{self._whole_ms:.4g} ms, "
        return (
            f"{time}{amount(self.flops, 'FLOP')}, {amount(self.bytes, 'B')} moved, "
            f"{amount(self.get_peak_memory_bytes(), 'B')} of memory at the peak"
        )

    def _bars(self) -> list[Bar]:
        return [
            Bar(x.name, ", ".join(x.operators), x.time_ms, x.flops, x.bytes) for x in self.kernels
        ]


def _cell(names: str) -> str:
    """Shorten names for a column of the table, and escape their control characters."""
    text = plain(names)
    return text if len(text) <= _WIDEST_NAMES else f"{text[: _WIDEST_NAMES - 3]}..."
