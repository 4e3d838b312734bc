"""The protocols that a back end implements for the runtime."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from graphdsl.compiler.pipeline import Compiled
from graphdsl.compiler.plan import Plan
from graphdsl.compiler.target import Choices
from graphdsl.ir.evaluation import Sizes
from graphdsl.ir.forking import cached_property
from graphdsl.ir.primitives import Graph, Precision
from graphdsl.ir.tensor import Array, DType, Tensor

Affinity: TypeAlias = Literal["performance", "efficiency"]


@dataclass(frozen=True)
class KernelInfo:
    """Describes one kernel of a compiled model."""

    name: str
    operators: tuple[str, ...]
    """The names of the operators that were fused into it."""
    _write: Callable[[], str] = field(repr=False, compare=False)

    @cached_property
    def source(self) -> str:
        """The kernel's code, as self-contained CUDA C++ or LLVM IR."""
        return self._write()


Block: TypeAlias = Any
"""Memory that a `Storage` has allocated. It has an `address`, and is freed when it is dropped."""


class Rows(NamedTuple):
    """The start of a block, as `count` rows of `width` bytes that begin `pitch` bytes apart."""

    block: Block
    count: int  # type: ignore[assignment]
    width: int
    pitch: int


class Storage(Protocol):
    """Holds the states of a context on the device. Each copy is over when its method returns.

    Rows are never empty, and a host array is contiguous bytes, of the shape `[count, width]`.
    """

    def allocate(self, size: int) -> Block: ...

    def write(self, target: Rows, array: Array) -> None: ...

    def read(self, array: Array, source: Rows) -> None: ...

    def copy(self, target: Rows, source: Rows) -> None: ...


class StateArguments(NamedTuple):
    """What a run of a stateful model needs beyond its inputs and outputs."""

    ceiling: "Call"
    """The call's sizes rounded up. Calls with one ceiling share a job, whatever their sizes."""
    blocks: Sequence[Block]
    """Those that hold the states, and then those that take their updates."""
    addresses: Array


@dataclass(frozen=True, eq=False)
class Call:
    """The sizes and output shapes for one set of input shapes. Runners cache jobs by `ceiling`."""

    sizes: Sizes
    outputs: tuple[tuple[tuple[int, ...], DType], ...]
    """The shape and the type of each output."""
    state: StateArguments | None = None

    @property
    def ceiling(self) -> "Call":
        return self.state.ceiling if self.state else self

    @cached_property
    def volume(self) -> int:
        """The product of the symbols' values: a rough measure of how much memory a run needs."""
        return math.prod(size or 1 for size in self.sizes.values())


class Runner(Protocol):
    """Owns the memory and the stream for one run at a time."""

    def reserve(self, largest: Sizes) -> None:
        """Set memory aside for runs at up to these sizes."""

    def run(
        self,
        call: Call,
        weights: Any,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        stream: Any = None,
    ) -> Sequence[Any]:
        """Fill `outputs` and return them.

        Host arrays are contiguous and of the right type. Only a back end with a `gpu_array_type`
        is given GPU arrays, None for an output to allocate on the GPU, or the caller's `stream`.
        A run with `call.state` raises its own index errors, even if it has to wait for them.
        """

    def synchronize(self) -> None:
        """Wait for the runs that are in flight, and raise any error that they found."""


class Probe(Protocol):
    """Steps through one run a launch at a time, numbered as in `Plan.launches`."""

    def launch(self, number: int) -> None: ...

    def read(self, buffer: Tensor) -> Array:
        """Return a flat copy of the current contents of a temporary or an output."""

    def time_launches(self) -> list[float]:
        """Run every launch, and return the seconds that each took."""

    def time_run(self) -> float:
        """Return the seconds that a normal run takes, without copies to or from the host."""


@dataclass(frozen=True)
class Rates:
    """A device's peak rates, for a roofline model."""

    flops_per_second: float
    bytes_per_second: float
    launch_seconds: float
    basis: str
    """Where the figures come from."""
    call_seconds: float = 0
    """What a run costs beside its kernels."""
    threads: int = 1
    """How many threads the peak rates are for."""
    waking_seconds: float = 0
    """A run that would take one thread less than this is not shared."""
    stage_seconds: float = 0
    """The wait for memory, and any barrier, in each of the stages that a kernel takes in turn."""
    access_seconds: float = 0
    """What a load or a store costs, with every thread at work, if it is not beside the last."""
    speedups: Mapping[str, float] = field(default_factory=dict)
    """The speed of products over `flops_per_second`, for "bytes" and by the name of other types."""


Release = Callable[[int, Callable[[], Array]], None]
"""Is called with a packed weight's index among the weights, and a function that unpacks it."""


class Program(Protocol):
    """A compiled graph. It holds no weights and no memory, and threads share it."""

    @property
    def kernels(self) -> tuple[KernelInfo, ...]: ...

    @property
    def compiled(self) -> Compiled | None:
        """The compiler's plans, or None on a back end that interprets the graph."""

    def create_runner(self) -> Runner: ...

    def probe(self, sizes: Sizes, weights: Any, inputs: Sequence[Array]) -> Probe | None:
        """Return a probe, or None on a back end that interprets the graph.

        `inputs` end with the states, each as its buffer lies in memory. The probe may write those.
        """


class Backend(Protocol):
    @property
    def description(self) -> str: ...

    @property
    def gpu_array_type(self) -> type | None:
        """The class of the GPU arrays that it returns, or None if it runs on the host."""

    @property
    def clock(self) -> str:
        """The name of the clock that a probe's times come from."""

    def rates(self, precision: Precision) -> Rates | None: ...

    def create_storage(self) -> Storage: ...

    def compile(
        self, graph: Graph, precision: Precision, choices: Choices | None = None
    ) -> Program: ...

    def prepare(
        self, programs: Sequence[Any], weights: Sequence[Array], release: Release | None = None
    ) -> Sequence[Any]:
        """Do the work on a model's weights alone, and return what `run` needs for each program.

        A weight may not be read until it is taken from `weights`. As soon as the results hold it in
        host memory, this may pass `release` its place and a function that gives it back. The caller
        may then free the weight at once.
        """


def describe_kernels(plan: Plan, writers: Sequence[Callable[[], str]]) -> tuple[KernelInfo, ...]:
    return tuple(
        KernelInfo(f"{kernel.kind}_{number}", kernel.operators, write)
        for number, (kernel, write) in enumerate(zip(plan.kernels, writers, strict=True))
    )


def is_gpu_array(array: Any) -> bool:
    """Whether DLPack places `array` in CUDA device memory or managed memory."""
    return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] in (2, 13)
