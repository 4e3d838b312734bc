"""What fusing contractions, tiling depthwise windows and storing halves save on a GPU."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

import graphdsl as dml
from benchmarks.kernels.audit import audit, plan_of
from benchmarks.networks import SEEDED
from benchmarks.seeded import seeded_weights
from benchmarks.timing import print_heading, print_row
from graphdsl.backends.cuda.codegen.tiling import CudaTarget
from graphdsl.compiler.passes.arena import byte_size
from graphdsl.compiler.plan import ContractKernel, Plan, ReduceKernel
from graphdsl.ir.shapes import estimate
from graphdsl.ir.tensor import FLOAT16
from models import mobilenet

_CONVNEXT_STAGES = ((96, 56), (768, 7))
_TOKENS, _WIDTH, _HEADS = 128, 768, 12

LEGEND = """
All are in float16 at batch 1. Apart, no two contractions share a kernel, and every depthwise
convolution is a reduction. Loads are the simulator's, of the input and the filter, and a request is
one instruction of a warp. The transformer block is BERT-base's at 128 tokens, with its
normalisations first. Its statistics are taken from the residual stream, which can overflow half.
The partial sums of a split K are float32, and are not counted."""


class _Apart(CudaTarget):
    """The same card, with no model by which to fuse contractions."""

    @property
    def fusion_model(self) -> None:  # type: ignore[override]
        return None

    @functools.cached_property
    def identity(self) -> str:
        return f"{super().identity} apart"


def table(networks: Sequence[str]) -> None:
    print_heading("Network", "What", "Apart", "Count", "Target")
    if "mobilenet" in networks:
        builder = dml.GraphBuilder("reference")
        mobilenet.declare_features(builder, seeded_weights(SEEDED["mobilenet"].gains))
        _compare("MobileNetV2's features", "Launches", builder, _launches, "at most 37")
    if "squeezenet" in networks:
        builder = SEEDED["squeezenet"].builder("reference")
        _compare("SqueezeNet", "Launches", builder, _launches, "at most 23")
    for channels, side in _CONVNEXT_STAGES:
        title, builder = f"7x7 depthwise, {channels}x{side}x{side}", depthwise_layer(channels, side)
        _compare(title, "Global bytes loaded for each output", builder, loaded_bytes)
        _compare(title, "Load requests for each 32 outputs", builder, load_requests)
    builder = transformer_block()
    _compare("A transformer block", "Launches", builder, _launches)
    shares = half_shares(plan_of(builder, "float16"))
    titles = "Bytes between kernels that are half", "The same, less what statistics are taken from"
    for title, share, target in zip(titles, shares, ("", "100%"), strict=True):
        print_row("A transformer block", title, "", f"{share:.0%}", target)
    print(LEGEND)


def _compare(
    network: str,
    what: str,
    builder: dml.GraphBuilder,
    count: Callable[[Plan], float],
    target: str = "",
) -> None:
    plans = (plan_of(builder, "float16", kind) for kind in (_Apart, CudaTarget))
    print_row(network, what, *(f"{count(plan):.3g}" for plan in plans), target)


def _launches(plan: Plan) -> float:
    return len(list(plan.launches({})))


def loaded_bytes(plan: Plan) -> float:
    return _loads_for_each_output(plan, "used_bytes")


def load_requests(plan: Plan) -> float:
    return 32 * _loads_for_each_output(plan, "requests")


def _loads_for_each_output(plan: Plan, counter: str) -> float:
    audits = audit(plan, sample=32, architectures=())
    total = sum(x.estimate(x.global_sites("load", "copy_async"), counter) for x in audits)
    return total / estimate(*plan.outputs[0].shape)


def half_shares(plan: Plan) -> tuple[float, float]:
    """Return the share of the activations' bytes that is half: of all, and of those not reduced."""
    reduced = {
        x for kernel in plan.kernels if isinstance(kernel, ReduceKernel) for x in kernel.reads
    }
    splits = (x for x in plan.kernels if isinstance(x, ContractKernel) and x.tile.split_k > 1)
    partial_sums = {buffer for kernel in splits for buffer in kernel.writes}
    sizes = {x: byte_size(x, {}) for x in plan.temporaries if x not in partial_sums}
    half = sum(size for buffer, size in sizes.items() if buffer.dtype == FLOAT16)
    return half / sum(sizes.values()), half / sum(sizes[x] for x in sizes if x not in reduced)


def depthwise_layer(channels: int, side: int) -> dml.GraphBuilder:
    """ConvNeXt's convolution, with halves and the channels last, as it has between other layers."""
    builder = dml.GraphBuilder("reference")
    x = builder.input("x", [1, side, side, channels], "float16").transpose(0, 3, 1, 2)
    filter = builder.weight("filter", np.zeros((channels, 1, 7, 7), np.float16))
    y = dml.convolution(x, filter, start_padding=[3, 3], end_padding=[3, 3], group_count=channels)
    builder.output("y", y.transpose(0, 2, 3, 1))
    return builder


def transformer_block() -> dml.GraphBuilder:
    builder = dml.GraphBuilder("reference")

    def linear(name: str, x: dml.Expression, outputs: int) -> dml.Expression:
        return x @ builder.weight(name, np.zeros((estimate(x.shape[-1]), outputs), np.float32))

    x = builder.input("x", [1, _TOKENS, _WIDTH])
    normalized = dml.layer_normalization(x)
    query, key, value = (
        linear(name, normalized, _WIDTH).reshape(1, _TOKENS, _HEADS, -1).transpose(0, 2, 1, 3)
        for name in ("query", "key", "value")
    )
    x += linear(
        "mix", dml.attention(query, key, value).transpose(0, 2, 1, 3).reshape(x.shape), _WIDTH
    )
    hidden = dml.activation_gelu(linear("up", dml.layer_normalization(x), 4 * _WIDTH))
    builder.output("y", x + linear("down", hidden, _WIDTH))
    return builder
