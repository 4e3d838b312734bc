"""Gets each engine ready to run one case. Each does so in a process of its own."""

import contextlib
import fcntl
import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

import graphdsl as dml
from benchmarks.gpu.cases import Case
from benchmarks.gpu.translator import place, translate
from graphdsl.runtime.device import backend_of
from models.weights import Array

_WARM_UP_RUNS = 3


@dataclass(frozen=True)
class Settings:
    device: str
    tune: bool
    lock: Path
    """A file that whoever times something on the card holds."""

    @property
    def has_gpu(self) -> bool:
        return self.device == "cuda"

    @contextlib.contextmanager
    def card_to_itself(self) -> Iterator[None]:
        """Tuners that shared the card would choose by noise. A process that dies lets go."""
        with self.lock.open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield


@dataclass(frozen=True)
class Ready:
    run: Callable[[], object]
    """Queues one run in PyTorch's current stream."""
    output: Array
    peak_bytes: int | None
    model: dml.Model | None = None


def oracle(case: Case) -> Array:
    """PyTorch on the CPU in float32, with nothing folded."""
    with torch.inference_mode():
        module = translate(case.builder("reference"), "cpu", torch.float32, tidy=False)
        return _to_host(module(torch.from_numpy(case.input()).float()))


def prepare_graphdsl(case: Case, settings: Settings) -> Ready:
    builder, input = case.builder(settings.device), case.input()
    with settings.card_to_itself() if settings.tune else contextlib.nullcontext():
        model = builder.build(precision=case.precision, tune=settings.tune)
    context = model.create_context()
    out = np.full(context.get_binding_shape("output"), np.nan, input.dtype)
    if not settings.has_gpu:
        context(input, out=out)
        return Ready(lambda: context(input, out=out), out, None, model)

    import cupy

    source, target, stream = cupy.asarray(input), cupy.asarray(out), torch.cuda.current_stream()

    def run() -> None:
        context(source, out=target, stream=stream)

    with settings.card_to_itself():
        # The result that is checked comes from a replay, like those that are timed.
        for _ in range(_WARM_UP_RUNS):
            target.fill(np.nan)
            torch.cuda.synchronize()
            run()
            torch.cuda.synchronize()
    gc.collect()
    # A run allocates nothing, so what is held now is its peak.
    backend: Any = backend_of(model.device)
    held = backend.driver.allocated_bytes + cupy.get_default_memory_pool().used_bytes()
    return Ready(run, target.get(), held, model)


def prepare_cudnn(case: Case, settings: Settings) -> Ready:
    module, input = _peer(case, settings)
    if not settings.has_gpu:
        return Ready(lambda: module(input), _to_host(module(input)), None)
    graph = torch.cuda.CUDAGraph()
    with settings.card_to_itself():
        for _ in range(_WARM_UP_RUNS):
            module(input)
        _forget_peak()
        # In the stream that warmed up, as a second one would get a second cuBLAS workspace.
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            output = module(input)
        peak = torch.cuda.max_memory_allocated()
        graph.replay()
        result = _to_host(output)

    def run(kept: object = (module, input, output)) -> None:
        """A graph does not keep alive the tensors that it reads."""
        graph.replay()

    return Ready(run, result, peak)


def prepare_compile(case: Case, settings: Settings) -> Ready:
    from torch._inductor.runtime.benchmarking import benchmarker

    # Inductor's own hook for such a lock is missing from releases that are still common.
    benchmarker.benchmark_gpu = _taking_turns(benchmarker.benchmark_gpu, settings)
    module, input = _peer(case, settings)
    # Otherwise each run would first copy the input into the CUDA graph's own buffer.
    torch._dynamo.mark_static_address(input)
    compiled = torch.compile(module, mode="max-autotune", fullgraph=True, dynamic=False)

    def run() -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return compiled(input)

    run()
    if not settings.has_gpu:
        return Ready(run, _to_host(run()), None)
    with settings.card_to_itself():
        # The first run compiled and tuned. The second records the graph, and later ones replay it.
        _forget_peak()
        for _ in range(_WARM_UP_RUNS):
            run()
        peak = torch.cuda.max_memory_allocated()
        return Ready(run, _to_host(run()), peak)


PREPARERS = {"graphdsl": prepare_graphdsl, "cudnn": prepare_cudnn, "compile": prepare_compile}


def permit_tf32(permitted: bool) -> None:
    """Inductor reads the older switches in some places and the newer one in others."""
    torch.backends.cuda.matmul.allow_tf32 = permitted
    torch.backends.cudnn.allow_tf32 = permitted
    torch.backends.cudnn.fp32_precision = "tf32" if permitted else "ieee"


def _peer(case: Case, settings: Settings) -> tuple[Any, Any]:
    """The module and its input, which is already in the type and the layout that suit it."""
    permit_tf32(case.precision == "tf32")
    torch.backends.cudnn.benchmark = True
    device = "cuda" if settings.has_gpu else "cpu"
    dtype = torch.float16 if case.precision == "float16" else torch.float32
    module = translate(case.builder("reference"), device, dtype)
    return module, place(torch.from_numpy(case.input()), device, dtype)


def _taking_turns(benchmark: Callable[..., Any], settings: Settings) -> Callable[..., Any]:
    is_inside = False

    def locked(*arguments: Any, **keywords: Any) -> Any:
        nonlocal is_inside
        if is_inside:  # Inductor's timers call one another.
            return benchmark(*arguments, **keywords)
        with settings.card_to_itself():
            is_inside = True
            try:
                return benchmark(*arguments, **keywords)
            finally:
                is_inside = False

    return locked


def _forget_peak() -> None:
    """What tuning allocated is not counted."""
    torch.cuda.synchronize()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()


def _to_host(tensor: Any) -> Array:
    return np.array(tensor.cpu().float().numpy())
