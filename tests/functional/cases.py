"""Draws random arguments for each function of `graphdsl.functional`, to compare it with PyTorch."""

import math
import warnings
from dataclasses import dataclass, field

import numpy as np
import torch

import graphdsl as dml
import graphdsl.functional as F

CASES = {}
"""By a function's name, what draws its keywords."""


def case(*names):
    return lambda draw: CASES.update(dict.fromkeys(names, draw)) or draw


@dataclass
class Data:
    """A tensor argument. `free` names the symbol of each axis that may be symbolic."""

    array: np.ndarray
    free: dict = field(default_factory=dict)


class Draw:
    def __init__(self, name, seed):
        self.name, self.random = name, np.random.default_rng([seed, *name.encode()])
        self.axes = int(name[-2]) if name[-2].isdigit() else 2

    def int(self, least, most):
        return int(self.random.integers(least, most + 1))

    def ints(self, least, most, count=None):
        return [self.int(least, most) for _ in range(self.axes if count is None else count)]

    def sizes(self, least, most):
        """One for all axes, or one for each."""
        return self.pick(self.int(least, most), tuple(self.ints(least, most)))

    def pick(self, *choices):
        return choices[self.int(0, len(choices) - 1)]

    def flag(self):
        return self.pick(False, True)

    def floats(self, *shape, free="", scale=1):
        array = (self.random.standard_normal(shape) * scale).astype(np.float32)
        return Data(array, {axis: x for axis, x in enumerate(free) if x != "."})

    def maybe(self, *shape):
        return self.pick(None, self.floats(*shape))

    def picture(self, channels=None, least=1, most=9, batched=None):
        batch = [self.int(1, 2)] * (self.flag() if batched is None else batched)
        shape = [*batch, channels or self.int(1, 3), *self.ints(least, most)]
        return self.floats(*shape, free="N" * len(batch) + "." + "DHW"[-self.axes :])


@case("conv1d", "conv2d", "conv3d")
def convolution(r):
    groups, depth, outputs = r.ints(1, 3, 3)
    padding = r.pick("same", "valid", r.sizes(0, 2), r.sizes(0, 2))
    return {
        "input": r.picture(groups * depth, 5, 7),
        "weight": r.floats(groups * outputs, depth, *r.ints(1, 3)),
        "bias": r.maybe(groups * outputs),
        "stride": 1 if padding == "same" else r.sizes(1, 3),
        "padding": padding,
        "dilation": r.sizes(1, 2),
        "groups": groups,
    }


@case("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def transposed_convolution(r):
    (groups, depth, outputs), stride = r.ints(1, 3, 3), r.ints(1, 3)
    return {
        "input": r.picture(groups * depth, 3, 5),
        "weight": r.floats(groups * depth, outputs, *r.ints(1, 4)),
        "bias": r.maybe(groups * outputs),
        "stride": stride,
        "padding": r.sizes(0, 1),
        "output_padding": [r.int(0, x - 1) for x in stride],
        "dilation": r.sizes(1, 2),
        "groups": groups,
    }


def window(r):
    sizes = {"kernel_size": (1, 3), "dilation": (1, 2), "padding": (0, 2), "stride": (1, 3)}
    return {key: r.sizes(*limits) for key, limits in sizes.items()}


@case("unfold")
def unfold(r):
    return {"input": r.picture(least=5), **window(r)}


@case("fold")
def fold(r):
    picture, options = r.picture(least=5), window(r)
    shape = torch.nn.functional.unfold(torch.from_numpy(picture.array), **options).shape
    columns = r.floats(*shape, free="N" * (len(shape) - 2))
    return {"input": columns, "output_size": picture.array.shape[-2:], **options}


def pooling(r, padded=True):
    kernel = r.ints(1, 4)
    options = {"kernel_size": kernel, "stride": r.pick(None, r.sizes(1, 3)), "ceil_mode": r.flag()}
    options |= {"padding": [r.int(0, x // 2) for x in kernel]} if padded else {}
    return {"input": r.picture(least=7), **{x: y for x, y in options.items() if y is not None}}


@case("avg_pool1d", "avg_pool2d", "avg_pool3d")
def average_pool(r):
    divisor = {"divisor_override": r.pick(None, r.int(1, 5))} if r.axes > 1 else {}
    return pooling(r) | {"count_include_pad": r.flag()} | divisor


@case("max_pool1d", "max_pool2d", "max_pool3d")
def max_pool(r):
    return pooling(r) | {"dilation": r.sizes(1, 2), "return_indices": r.flag()}


@case("lp_pool1d", "lp_pool2d", "lp_pool3d")
def lp_pool(r):
    options = pooling(r, padded=False) | {"norm_type": r.pick(1, 2, 4, math.inf, -math.inf)}
    return options | ({"kernel_size": options["kernel_size"][0]} if r.axes == 1 else {})


@case("max_unpool1d", "max_unpool2d", "max_unpool3d")
def max_unpool(r):
    options = pooling(r) | {"ceil_mode": False}
    picture = options.pop("input")
    pool = getattr(torch.nn.functional, r.name.replace("un", ""))
    pair = pool(torch.from_numpy(picture.array), **options, return_indices=True)
    values, indices = (Data(x.numpy(), picture.free) for x in pair)
    del options["ceil_mode"]
    size = picture.array.shape[r.pick(0, -r.axes) if picture.array.ndim > r.axes + 1 else 1 :]
    return {"input": values, "indices": indices, "output_size": r.pick(size, size, None), **options}


@case(*(f"adaptive_{kind}_pool{axes}d" for kind in ("avg", "max") for axes in (1, 2, 3)))
def adaptive_pool(r):
    each = [r.pick(None, 1, r.int(2, 7), r.int(2, 7)) for _ in range(r.axes)]
    size = r.pick(r.int(1, 4), each if r.axes > 1 else [r.int(1, 12)])
    indices = {"return_indices": r.flag()} if "max" in r.name else {}
    return {"input": r.picture(most=12), "output_size": size, **indices}


ACTIVATIONS = {
    **{x: {} for x in "relu relu6 selu silu mish sigmoid logsigmoid tanh".split()},  # noqa: SIM905
    **{x: {} for x in ("hardsigmoid", "hardswish", "softsign", "tanhshrink")},
    "leaky_relu": {"negative_slope": [0.01, 0.2, -1.5]},
    "rrelu": {"lower": [0.1, 0.2], "upper": [0.2, 0.7]},
    "elu": {"alpha": [1.0, 0.3]},
    "celu": {"alpha": [1.0, 0.3, -2.0]},
    "gelu": {"approximate": ["none", "tanh"]},
    "hardtanh": {"min_val": [-1.0, 0.5], "max_val": [0.5, 3]},
    "threshold": {"threshold": [0, 0.5], "value": [-7, 2.5]},
    "softplus": {"beta": [1, 2.5, -1], "threshold": [20, 1]},
    "hardshrink": {"lambd": [0.5, 0, 2]},
    "softshrink": {"lambd": [0.5, 0, 2]},
    **{x: {"training": [False], "p": [0, 0.3]} for x in F.__all__ if "dropout" in x},
}


@case(*ACTIVATIONS)
def activation(r):
    x = r.floats(2, 3, 4, free="N.W", scale=4)
    x.array[0, 0] = 0, 0.5, np.nan, r.pick(100, -100)
    return {"input": x} | {key: r.pick(*each) for key, each in ACTIVATIONS[r.name].items()}


@case("prelu")
def prelu(r):
    x = r.floats(2, 3, *r.ints(1, 3, r.int(0, 2)), free="N")
    return {"input": x, "weight": r.floats(r.pick(1, 3))}


@case("glu", "softmax", "softmin", "log_softmax")
def along_an_axis(r):
    rank = r.int(1, 4)
    x = r.floats(*(2 * size for size in r.ints(1, 3, rank)), free="ABCD"[:rank])
    options = {"input": x, "dim": r.int(-rank, rank - 1)}
    if r.name != "glu":
        options |= r.pick({}, {"dim": None}, {"dtype": torch.float64})
    return options


@case("batch_norm", "instance_norm", "group_norm")
def by_channel(r):
    r.axes = r.int(1, 3)
    options = {"input": r.picture(6, 3, 5, True), "eps": r.pick(1e-5, 0.1)}
    options |= {"weight": r.maybe(6), "bias": r.maybe(6)}
    if r.name == "group_norm":
        return options | {"num_groups": r.pick(1, 2, 3, 6)}
    if r.name == "batch_norm" and r.flag():
        options["input"] = r.floats(5, 6, free="N")
    is_own = r.flag()
    given = [None, None] if is_own else [r.floats(6), Data(r.floats(6).array ** 2)]
    options |= {"running_mean": given[0], "running_var": given[1]}
    return options | {"training" if r.name == "batch_norm" else "use_input_stats": is_own}


@case("layer_norm", "rms_norm")
def over_the_last_axes(r):
    shape = r.ints(3, 5, r.int(1, 2))
    x = r.floats(2, 3, *shape, free="NL", scale=r.pick(1, 1e-3))
    options = {"input": x, "normalized_shape": shape, "weight": r.maybe(*shape)}
    bias = {"bias": r.maybe(*shape)} if r.name == "layer_norm" else {}
    return options | bias | r.pick({}, {"eps": 0.1})


@case("local_response_norm")
def local_response_norm(r):
    options = {"size": r.int(1, 5), "alpha": 0.5, "beta": r.pick(0.75, 2), "k": r.pick(1, 2)}
    return {"input": r.picture(r.int(1, 7), batched=True), **options}


NORMS = (0, 1, 2, 3, 0.5, math.inf)


@case("normalize")
def normalize(r):
    options = {"p": r.pick(*NORMS, 2), "dim": r.pick(1, -1, [0, 2]), "eps": r.pick(1e-12, 2.0)}
    return {"input": r.floats(2, 3, 4, free="N.W"), **options}


@case("cosine_similarity", "pairwise_distance")
def of_two_tensors(r):
    second = r.floats(*r.pick((2, 3, 4), (3, 1), (4,)))
    options = {"x1": r.floats(2, 3, 4, free="N"), "x2": second, "eps": r.pick(1e-8, 1.5)}
    if r.name == "cosine_similarity":
        return options | {"dim": r.int(-3, 2)}
    return options | {"p": r.pick(*NORMS), "keepdim": r.flag()}


@case("pdist")
def pdist(r):
    return {"input": r.floats(r.int(2, 5), 4, free=".W"), "p": r.pick(*NORMS)}


@case("linear")
def linear(r):
    rank = r.int(0, 3)
    x = r.floats(*r.ints(1, 3, rank), 5, free="ABC"[:rank])
    matrix = {"weight": r.floats(4, 5), "bias": r.maybe(4)}
    return {"input": x, **r.pick(matrix, matrix, {"weight": r.floats(5)})}


@case("bilinear")
def bilinear(r):
    batch = r.ints(1, 3, r.int(0, 2))
    first, second = (r.floats(*batch, size, free="AB"[: len(batch)]) for size in (3, 4))
    return {"input1": first, "input2": second, "weight": r.floats(5, 3, 4), "bias": r.maybe(5)}


@case("embedding", "one_hot")
def lookup(r):
    rank = r.int(0, 2)
    array = np.asarray(r.random.integers(0, 6, r.ints(1, 4, rank)))
    indices = Data(array, dict(enumerate("AB"[:rank])))
    if r.name == "one_hot":
        return {"input": indices, "num_classes": r.int(6, 8)}
    options = {"padding_idx": r.pick(None, 0, -1), "max_norm": r.pick(None, 1.5)}
    return {"input": indices, "weight": r.floats(6, 4), "norm_type": r.pick(1.0, 2.0), **options}


@case("embedding_bag")
def embedding_bag(r):
    mode, shape = r.pick("sum", "mean", "max"), r.pick((3, 2), (7,))
    indices = Data(r.random.integers(0, 4, shape), dict(enumerate("AB"[: len(shape)])))
    options = {"input": indices, "weight": r.floats(4, 5), "mode": mode}
    options |= {"padding_idx": r.pick(None, 0, -1), "max_norm": r.pick(None, 1.5)}
    if mode == "sum" and r.flag():
        options["per_sample_weights"] = r.floats(*shape, free="AB"[: len(shape)])
    if len(shape) == 1:
        offsets = Data(np.array([0, *sorted(r.ints(0, 7, 3)), 7]), {0: "B"})
        options |= {"offsets": offsets, "include_last_offset": r.flag()}
    return options


def mask(r, shape, free, seen):
    """One of floats or of bools, which lets every query see the first key."""
    floats = r.floats(*shape, free=free)
    bools = (floats.array > 0) | (np.arange(shape[-1]) == 0)
    return r.pick(floats, Data(bools == seen, floats.free))


@case("scaled_dot_product_attention")
def attention(r):
    (queries, keys), shared = r.ints(1, 5, 2), r.pick(4, 4, 2, 1)
    keys, symbol = r.pick((queries, "L"), (keys, "S"))
    hidden = mask(r, (queries, keys), f"L{symbol}", True)
    return {
        "query": r.floats(2, 4, queries, 3, free="N.L"),
        "key": r.floats(2, shared, keys, 3, free=f"N.{symbol}"),
        "value": r.floats(2, shared, keys, 5, free=f"N.{symbol}"),
        "scale": r.pick(None, 0.3),
        "enable_gqa": shared == 2,
        **r.pick({}, {"is_causal": True}, {"attn_mask": hidden}),
    }


@case("multi_head_attention_forward")
def multi_head_attention(r):
    (queries, keys), heads, batch = r.ints(1, 4, 2), r.pick(1, 2, 3), r.pick([], [2])
    free, is_separate, extra = "N" * len(batch), r.flag(), r.flag()
    options = {
        "query": r.floats(queries, *batch, 6, free=f"L{free}"),
        **{x: r.floats(keys, *batch, 6, free=f"S{free}") for x in ("key", "value")},
        **{x: r.floats(1, 1, 6) if extra else None for x in ("bias_k", "bias_v")},
        **{f"{x}_proj_weight": r.floats(6, 6, scale=0.3) if is_separate else None for x in "qkv"},
        **{x: r.flag() for x in ("add_zero_attn", "need_weights", "average_attn_weights")},
        "in_proj_weight": None if is_separate else r.floats(18, 6, scale=0.3),
        "in_proj_bias": r.maybe(18),
        "out_proj_weight": r.floats(6, 6),
        "out_proj_bias": r.maybe(6),
        "key_padding_mask": r.pick(None, mask(r, (*batch, keys), f"{free}S", False)),
        "attn_mask": r.pick(
            None,
            mask(r, (queries, keys), "LS", False),
            mask(r, (math.prod(batch) * heads, queries, keys), ".LS", False),
        ),
    }
    if not extra and r.flag():
        options |= {
            f"static_{x}": r.floats(math.prod(batch) * heads, keys, 6 // heads) for x in "kv"
        }
    sizes = {"embed_dim_to_check": 6, "num_heads": heads, "use_separate_proj_weight": is_separate}
    return options | sizes | {"dropout_p": 0.1, "training": False}


@case("pad")
def pad(r):
    r.axes, mode = r.int(1, 3), r.pick("constant", "reflect", "replicate", "circular")
    options = {"input": r.picture(least=5, most=6), "pad": r.ints(r.pick(0, -2), 3, 2 * r.axes)}
    return options | {"mode": mode, "value": r.pick(None, 1.5) if mode == "constant" else None}


@case("pixel_shuffle", "pixel_unshuffle", "channel_shuffle")
def shuffle(r):
    batch, factor = r.ints(1, 2, r.int(0, 2)), r.int(1, 3)
    if r.name == "channel_shuffle":
        return {"input": r.picture(2 * factor, batched=True), "groups": factor}
    x = r.floats(*batch, 2 * factor**2, factor, 2 * factor, free="AB"[: len(batch)] + ".HW")
    return {"input": x, "downscale_factor" if "un" in r.name else "upscale_factor": factor}


@case("interpolate")
def interpolate(r):
    mode = r.pick("nearest", "nearest-exact", "area", "linear", "bilinear", "bicubic", "trilinear")
    r.axes = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}.get(mode, r.int(1, 3))
    longest = 60 // r.axes**2 + 4
    options = {"input": r.picture(None, 4, longest, True), "mode": mode}
    factors = [r.pick(0.3, 0.5, 0.7, 1, 1.1, 1.5, 2, 3, 1 / 3, 2.37) for _ in range(r.axes)]
    scaled = {"scale_factor": r.pick(factors, factors[0]), "recompute_scale_factor": r.flag()}
    options |= r.pick({"size": r.sizes(1, longest)}, scaled)
    if mode.startswith("bi") and r.flag():
        return options | {"antialias": True}
    return options | ({} if mode[0] in "na" else {"align_corners": r.pick(None, False, True)})


@case("grid_sample", "affine_grid")
def on_a_grid(r):
    r.axes = r.int(2, 3)
    x, corners = r.picture(least=2, most=5, batched=True), r.pick(None, False, True)
    batch = len(x.array)
    if r.name == "affine_grid":
        theta = r.floats(batch, r.axes, r.axes + 1)
        return {"theta": theta, "size": [batch, 1, *r.ints(1, 4)], "align_corners": corners}
    return {
        "input": x,
        "grid": r.floats(batch, *r.ints(1, 3), r.axes, free="N"),
        "mode": r.pick("bilinear", "nearest", *["bicubic"] * (r.axes == 2)),
        "padding_mode": r.pick("zeros", "border", "reflection"),
        "align_corners": corners,
    }


def in_pytorch(name, options):
    """PyTorch's results as a list of arrays."""
    given = {x: torch.tensor(y.array) if isinstance(y, Data) else y for x, y in options.items()}
    with warnings.catch_warnings(action="ignore"):
        results = getattr(torch.nn.functional, name)(**given)
    return [
        x.numpy() for x in (results if isinstance(results, tuple) else [results]) if x is not None
    ]


def declared(name, options, device, symbolic):
    """A builder whose outputs are the function's results, and the data for its inputs."""
    builder, given, feeds = dml.GraphBuilder(device), dict(options), {}
    for key, data in options.items():
        if isinstance(data, Data):
            free = data.free if symbolic else {}
            shape = [free.get(axis, size) for axis, size in enumerate(data.array.shape)]
            given[key], feeds[key] = builder.input(key, shape, data.array.dtype), data.array
    results = getattr(F, name)(**given)
    for place, result in enumerate(results if isinstance(results, tuple) else [results]):
        if result is not None:
            builder.output(f"y{place}", result)
    return builder, feeds


def compare(name, seed, device, symbolic):
    """Compare on one draw. Return False if PyTorch refuses it."""
    options = CASES[name](Draw(name, seed))
    try:
        expected = in_pytorch(name, options)
    except (RuntimeError, ValueError):
        return False
    builder, feeds = declared(name, options, device, symbolic)
    shown = {x: y.array.shape if isinstance(y, Data) else y for x, y in options.items()}
    for result, wanted in zip(builder.build().run(feeds).values(), expected, strict=True):
        np.testing.assert_allclose(result, wanted, 2e-5, 2e-5, err_msg=str(shown), strict=True)
    return True
