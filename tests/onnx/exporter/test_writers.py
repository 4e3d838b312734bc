"""Each operator is either written so that ONNX Runtime agrees with it, or refused by name."""

import numpy as np
import pytest

import graphdsl as dml
from graphdsl.onnx.exporter.model import WRITERS
from graphdsl.ops.core.registry import OPERATORS
from tests.onnx.exporter.checks import check_export, declare, feed, open_session
from tests.support import noise


def integers(*shape, low=-50, high=50, dtype=np.int32):
    return np.random.default_rng([*shape, high]).integers(low, high, shape).astype(dtype)


def finite(*results):
    return tuple(np.nan_to_num(x, nan=-7, posinf=7) for x in results)


def octets(*shape):
    return integers(*shape, low=0, high=256, dtype=np.uint8)


def fused(name, *parameters):
    return dml.FusedActivation(dml.OperatorType[f"ACTIVATION_{name}"], *parameters)


def call(kind, *arguments, **keywords):
    """The operator on a case's inputs, and then these arguments."""
    return lambda *inputs: getattr(dml, kind)(*inputs, *arguments, **keywords)


X, Y, ROW, CUBE = noise(2, 4, 6, 8), noise(2, 4, 6, 8, seed=1), noise(8), noise(3, 4, 5)
CHANNELS, UNIT, WHOLE = noise(4), (abs(np.tanh(X)) + 0.1) / 1.2, integers(3, 8)
DIVISORS = np.array([-7, -3, -2, -1, 1, 2, 3, 7], np.int32)
SPECIAL = np.array([np.nan, np.inf, -np.inf, 0, 1], np.float32)
PLACES, FILTER = integers(3, 2, 5, low=-4, high=4), noise(6, 4, 3, 2)
NEAREST, LINEAR, CUBIC = dml.InterpolationMode
BACKWARD, DECREASING = dml.ConvolutionDirection.BACKWARD, dml.AxisDirection.DECREASING
TRANSPOSE, BOTH_WAYS = dml.MatrixTransform.TRANSPOSE, dml.RecurrentNetworkDirection.BIDIRECTIONAL
SLIDE = {"strides": [2, 1], "start_padding": [1, 0], "end_padding": [0, 1], "dilations": [1, 2]}
REGIONS = [X, np.array([[0.3, 1, 6, 4.2], [2, 0.4, 7.5, 3]], np.float32), np.array([1, 0], "u4")]
SIZES = [2, 4, 9, 5]

ONE_FLOAT = """abs negate identity exp log sqrt sin cos tan asin acos atan sinh cosh tanh asinh
atanh erf recip sign floor ceil round transpose upper_triangle lower_triangle shape_of
instance_normalization layer_normalization rms_normalization lp_normalization argmax argmin
reduce_sum reduce_mean reduce_product reduce_max reduce_min reduce_l1 reduce_l2 reduce_sum_square
reduce_log_sum reduce_log_sum_exp""".split()  # noqa: SIM905
TWO_NUMBERS = """add subtract multiply divide true_divide modulus_truncate modulus_floor
floor_divide max min mean difference_square threshold equals not_equals less_than greater_than
less_than_or_equal greater_than_or_equal logical_and logical_or logical_xor""".split()  # noqa: SIM905
PLAIN_ACTIVATIONS = """celu elu gelu hard_max hard_sigmoid hard_swish identity leaky_relu
log_soft_max mish relu scaled_elu scaled_tanh shrink sigmoid soft_max softplus softsign swish tanh
thresholded_relu""".split()  # noqa: SIM905
NEVER_FUSED = ("INVALID", "HARDMAX", "SOFTMAX", "PARAMETERIZED_RELU")


def layer(gates, sides, *leading):
    shapes = [(5, 3, 2), (sides, 4 * gates, 2), (sides, 4 * gates, 4), (sides, 8 * gates)]
    return [noise(*leading, *shape) / 2 for shape in [*shapes, (sides, 3, 4)]]


WITH_NAN = np.float32([[np.nan, 1, np.nan, -0.0, np.nan, 0, np.inf], [2, 1, 1, 3, 2, 3, 1]])
CASES = [
    *((call(kind), UNIT[0, :2, :3]) for kind in ONE_FLOAT),
    *((call(kind), X * 3) for kind in ("abs", "sign", "floor", "ceil", "round")),
    *((call(kind), WHOLE) for kind in ("abs", "exp", "floor", "activation_relu", "reduce_mean")),
    *((call(kind), *pair) for kind in TWO_NUMBERS for pair in [(X * 3, ROW), (WHOLE, DIVISORS)]),
    *((call(f"activation_{kind}"), X * 2) for kind in PLAIN_ACTIVATIONS),
    *(
        (call("add", dml.FusedActivation(kind, 0.7, 0.3)), X, ROW)
        for kind in dml.OperatorType
        if not kind.name.endswith(NEVER_FUSED)
    ),
    *(
        (call(f"bit_{kind}"), *pair)
        for kind in ("and", "or", "xor")
        for pair in [(WHOLE, DIVISORS), (X > 0, Y > 0)]
    ),
    *((call(f"bit_shift_{side}"), octets(8), octets(8) % 8) for side in ("left", "right")),
    (lambda x: (dml.bit_not(x), dml.logical_not(x), dml.is_nan(x)), WHOLE),
    (lambda x: (dml.is_nan(x), dml.is_infinity(x), dml.is_infinity(x, "negative")), SPECIAL),
    (lambda x, y: (dml.acosh(x + 1), x**y, 2**y, x + (y > 0)), UNIT, Y),
    (lambda x, y: (x % y, x * 0.5, x < 0.5), WHOLE.astype(np.int64) + 2**60, DIVISORS),
    (lambda x, y: (dml.where(x > 0, y, 1), (x * 9).astype("int8"), x.astype("float32")), X, ROW),
    (lambda x, y: (dml.clip(x, -0.5, 1), dml.clip(x, max=0), dml.clip(x, y, 0.5)), X, ROW),
    (lambda x, y: dml.elementwise(lambda a, b: dml.exp(a) * b, x, y), X, ROW),
    (lambda x: x[:, : dml.size_from((x[0] > 0).sum())], WHOLE),
    (call("activation_linear", 2, 3), X),
    (call("activation_parametric_softplus", 2, 3), X),
    (call("activation_gelu", approximate=True), X),
    (call("activation_soft_max", 1), X),
    (call("activation_parameterized_relu"), X, CHANNELS),
    (lambda x, bias: dml.value_scale_2d(x, 2, bias), X, CHANNELS),
    # Views
    (lambda x: (x.reshape(-1, 8), x.transpose(0, -1, 1, 2), dml.tile(x, [1, 2, 1, 3])), X),
    (lambda x: (x[1], x[..., ::-1], x[:, None, -2, 5:0:-2], x[:, -9:9, 9::-4], x[:, 3:1]), X),
    (lambda x: (x[:, -9::-1], x[0, 0, 0, 0], x[...], x[1:1].reshape(4, 0)), X),
    (call("slice", [0, 1, 0, 2], [2, 3, 6, 5], [1, 2, -4, -1]), X),
    (call("reinterpret", "float32", [8, 48], [48, 1]), X),
    (call("broadcast_to", [3, 2, 8]), ROW),
    (call("split", -1, [3, 0, 5]), X),
    (lambda x, y: dml.join([x, y], -1), noise(3, 2), WHOLE),
    (lambda x: (dml.upper_triangle(x, 2), dml.lower_triangle(x, -1)), X),
    *(
        (call("padding", dml.PaddingMode[mode], 7, [0, 1, 2, 0], [0, 0, 3, 1]), X)
        for mode in ("CONSTANT", "EDGE", "REFLECTION", "WRAP")
    ),
    *(
        (call(kind, 2, order), noise(2, 8, 4, 6))
        for kind in ("depth_to_space", "space_to_depth")
        for order in dml.DepthSpaceOrder
    ),
    (lambda builder: dml.fill_value_constant(builder, [2, 3], "int64", 2**60 + 1),),
    (lambda builder: dml.fill_value_sequence(builder, [2, 3], dml.FLOAT32, 1.5, -2),),
    (lambda builder: dml.diagonal_matrix(builder, [2, 3, 4], "float32", 1, 5),),
    # Indices
    (call("take", 1), X, PLACES),
    (call("gather", 2, 1), X, np.array([[[[5, 0, 2]]]], np.uint32)),
    (call("gather_elements", 1), CUBE, PLACES),
    (call("gather_nd"), X, np.array([[1, -1], [0, 2]])),
    (call("gather_nd", 3, 2, 1), CUBE[None], np.array([[[[1], [0], [3]]]])),
    (call("one_hot", 3, 1), PLACES[:, :1], np.array([2, 7], np.float32)),
    (call("reverse_subsequences", 1), CUBE, integers(3, 1, 5, low=0, high=7)),
    *(
        (call("scatter_elements", 1, how), CUBE, PLACES, noise(3, 2, 5))
        for how in ("add", "multiply", "max", "min")
    ),
    (call("scatter_nd"), CUBE, np.array([[2, 1], [0, -1]]), noise(2, 5)),
    (call("sort"), X),
    (call("argsort", 1, dml.AxisDirection.DECREASING, "int32"), X),
    (lambda x: (dml.sort(x > 0), dml.argsort(x > 0)), X),
    (call("top_k", 2, 3), X),
    (call("top_k", -1, 2, dml.AxisDirection.INCREASING, "int64"), X),
    # Reductions
    *((call("reduce", function, [3, 1]), UNIT) for function in dml.ReduceFunction),
    (lambda x: (dml.reduce_sum(x, -1, True), dml.reduce_l1(x, []), dml.reduce(x, dml.SUM, [])), X),
    (call("argmax", 1, direction=DECREASING), WHOLE // 30),
    (call("cumulative_summation", 2, DECREASING, True), X),
    (call("cumulative_product", -1), X),
    (lambda a, b: (a // b, a % b), np.int8([-128, 127, -7, 6]), np.int8([3, -3, 2, -2])),
    (call("padding", dml.CONSTANT, 3, [-9], [4]), ROW),
    *(
        (call(name, 1), np.full((2, 4), 100).astype(dtype))
        for name in ("reduce_sum", "reduce_product", "reduce_l1", "cumulative_summation")
        for dtype in ("bool", "int8", "uint16")
    ),
    # Products
    (call("convolution", fused_activation=fused("RELU"), **SLIDE), X, FILTER, noise(1, 6, 1, 1)),
    (call("convolution", mode=dml.CONVOLUTION, group_count=2), X, FILTER[:, :2], noise(1)),
    (call("convolution"), CUBE, noise(2, 4, 3)),
    *(
        (call("convolution", direction=BACKWARD, **SLIDE, **more), X, noise(4, 4, 3, 2), CHANNELS)
        for more in [{}, {"output_padding": [1, 0]}, {"output_sizes": [2, 4, 15, 10]}]
    ),
    (call("matmul"), X, ROW),
    (call("matmul"), WHOLE, integers(8, 2)),
    (call("gemm", TRANSPOSE, TRANSPOSE, 2, 3), noise(3, 4), noise(8, 3), ROW),
    (call("gemm", TRANSPOSE, alpha=2, beta=3, fused_activation=fused("TANH")), X / 9, Y, ROW),
    (lambda x, y: dml.einsum("...ij, ...kj -> ...ik", x, y), X, Y),
    (call("attention", causal=True), X, Y[:, :2], X[:, 2:]),
    (call("attention", scale=0.3), X, Y, X, np.tri(6, 6, -1, bool)),
    (call("attention"), X, Y, X, noise(6, 6)),
    # Normalisations
    (call("batch_normalization", epsilon=0.1), X, CHANNELS, abs(CHANNELS), -CHANNELS, CHANNELS + 1),
    (call("batch_normalization"), X, Y[:1], UNIT[:1], CHANNELS, noise(1)),
    (call("instance_normalization", epsilon=0.1), X, CHANNELS, noise(1, 4, 1, 1)),
    (call("mean_variance_normalization", axes=[2, 3]), X, Y),
    (call("mean_variance_normalization", [0, 2, 3], True, 0.1), X, CHANNELS, -CHANNELS),
    (call("mean_variance_normalization", axes=[1], normalize_variance=False), X),
    (call("layer_normalization", epsilon=0.1), X, ROW, -ROW),
    (call("layer_normalization", axis=2), X, ROW, Y),
    (call("rms_normalization", 2, 0.1), X, ROW),
    (lambda x, s: dml.group_normalization(x, 2, s, -s, 0.1, fused("RELU")), X, CHANNELS),
    (call("lp_normalization", 1, 3.0, 1), X),
    *(
        (call("local_response_normalization", across, size, 0.5, 0.75, 2), X)
        for across in (True, False)
        for size in (3, 4)
    ),
    # Pooling and sampling
    (call("max_pooling", [3, 2], output_indices=True, **SLIDE), X),
    (call("max_pooling", [2, 3], [3, 2], output_indices=True, ceil_mode=True), CUBE),
    (call("max_pooling", [3], [3], [1], [1], ceil_mode=True), CUBE),
    *(
        (call("average_pooling", window_sizes=[3, 2], include_padding=a, ceil_mode=b, **SLIDE), X)
        for a in (False, True)
        for b in (False, True)
    ),
    (lambda x: (dml.average_pooling(x, [], [6, 8]), dml.lp_pooling(x, [6, 8], p=3)), X),
    (call("lp_pooling", [3, 2], p=3, **SLIDE), X),
    (call("fold", [6, 5], [3, 2], **SLIDE), noise(2, 12, 12)),
    *((call("up_sample_2d", dml.Size2D(2, 3), mode), X) for mode in dml.InterpolationMode),
    *(
        (call("resample", SIZES, mode, alignment=alignment), X)
        for mode in (LINEAR, CUBIC)
        for alignment in ("pixels", "centres", "corners", "pixels_or_first")
    ),
    *(
        (call("resample", [2, 4, 12, 4], NEAREST, [], [0] * 4, [0] * 4, rounding=rounding), X)
        for rounding in ("down", "up", "half_down", "half_up")
    ),
    (call("resample", SIZES, LINEAR, [1, 1, 1.6, 0.7]), X),
    (call("resample", SIZES, LINEAR, [1, 1, 3, 3], [0] * 4, [0] * 4, "corners"), X),
    (call("resample", SIZES, LINEAR, [], [None] * 4, [None, None, -0.5, None]), X),
    (call("resample", SIZES, LINEAR, exclude_outside=True), X),
    (call("resample", SIZES, CUBIC, antialiased=True, exclude_outside=True), X),
    *(
        (call("grid_sample", mode, dml.PaddingMode[border], corners), X, noise(2, 3, 5, 2))
        for mode, border, corners in [
            (LINEAR, "CONSTANT", False),
            (NEAREST, "EDGE", True),
            (LINEAR, "REFLECTION", True),
        ]
    ),
    (call("roi_align", spatial_scale_y=0.8, output_height=2, output_width=3), *REGIONS),
    (call("roi_align", minimum_samples_per_output=0), *REGIONS),
    (call("roi_align", out_of_range="clamp"), *REGIONS[:2], np.int32([9, -1])),
    (call("roi_align", input_pixel_offset=0, maximum_samples_per_output=1), *REGIONS),
    (call("roi_align", dml.ReduceFunction.MAX, largest_term=True, output_width=2), *REGIONS),
    # Recurrent layers
    (call("rnn", activation_descs=[fused("LEAKY_RELU", 0.2)]), *layer(1, 1)),
    (call("gru", direction=BOTH_WAYS), *layer(3, 2, 1), np.array([[5, 2, 3]], np.uint32)),
    (call("gru", linear_before_reset=False, output_options=dml.OutputOptions.Single), *layer(3, 1)),
    (
        call("gru", activation_descs=[fused("HARD_SIGMOID", 0.3, 0.4), fused("ELU", 2)]),
        *layer(3, 1),
    ),
    (call("lstm", direction=BOTH_WAYS), *layer(4, 2), noise(2, 3, 4), np.array([5, 2, 3])),
    (lambda *x: dml.lstm(*x[:-1], peephole=x[-1], clip_threshold=0.7), *layer(4, 1), noise(1, 12)),
    (
        call("lstm", couple_input_forget=True, output_options=dml.OutputOptions.Sequence),
        *layer(4, 1),
    ),
    (call("atan_yx"), X, Y),
    (call("expm1"), X),
    (call("log1p"), UNIT),
    (call("round", "toward_zero"), X),
    (call("padding", dml.PaddingMode.SYMMETRIC, 0, [1], [1]), ROW),
    (call("padding", dml.PaddingMode.REFLECTION, 0, [8], [1]), ROW),
    (call("padding", dml.PaddingMode.REFLECTION, 0, [2, -1], [3, 19]), noise(1, 8)),
    (lambda a, b: dml.einsum("...Ba,ba", a, b), CUBE, noise(2, 5)),
    # Bools, for which ONNX or its engines lack some operators
    (lambda a, b: (dml.where(a > 0, b > 0, a > b), dml.clip(a > 0, b > 1, b > -1)), X, Y),
    (lambda a, b: (dml.maximum(a > 0, b > 0), dml.minimum(a > 0, b > 0)), X, Y),
    (lambda x: ((x > 1).argmax(1), (x > -1).argmin(), (x > 1).any(1), (x > -1).all(1)), X),
    (lambda x: ((x > 0).any(1), (x > 0).all(1)), noise(3, 0)),
    # Signals
    (call("dft", 12, 1), noise(3, 10, 4, 2)),
    (call("dft", inverse=True), noise(8, 1)),
    (call("dft", onesided=True), noise(3, 16, 1)),
    (call("dft", inverse=True, onesided=True), noise(3, 9, 2)),
    (call("dft", 24, inverse=True, onesided=True), noise(3, 9, 2)),
    (call("dft", 6, onesided=True), noise(3, 9, 1)),
    (call("dft", 15, inverse=True, onesided=True), noise(3, 9, 2)),
    (lambda x, window: dml.stft(x, 3, window), noise(2, 3, 30, 1), ROW),
    (call("stft", 5, None, 8, False), noise(30, 2)),
    (lambda builder, x: x @ dml.mel_weight_matrix(builder, 5, 14, 8000, 300, 4000), X),
    # Random numbers
    (lambda builder, seed: dml.random_uniform(builder, [3, 4], seed), integers(2)),
    (lambda builder, x: x + dml.random_normal(builder, x.shape, 5), X),
    (call("random_categorical", 5, 3), X),
    # Sizes from data
    (lambda x: (dml.non_zero(x > 0), dml.non_zero(dml.floor(x)), dml.non_zero(x.sum())), X),
    (lambda x: (*dml.unique(x), *dml.unique(x > 0, 1, False)), integers(2, 9, low=-3, high=3)),
    (lambda x: finite(*dml.unique(x, sorted=False), *dml.unique(x, equal_nan=False)), WITH_NAN),
    (lambda x: finite(*dml.unique(x, -1), *dml.unique(x, 1, equal_nan=False)), WITH_NAN),
    (lambda x: tuple(np.unique_all(x[x < -1])), WITH_NAN),
    (call("non_max_suppression"), noise(2, 9, 4), noise(2, 3, 9)),
    (call("non_max_suppression", 3, 0.1, -0.5, True), abs(noise(2, 9, 4)), noise(2, 3, 9)),
    # Quantisation
    (call("quantize_linear", 0.01, 100), X),
    (call("quantize_linear", -3, "int8"), X, abs(CHANNELS) / 30),
    (call("quantize_linear", axis=3, block_size=3), X, UNIT[..., :3] / 30),
    (call("dequantize_linear", axis=-1), octets(3, 8), ROW, octets(8)),
    (
        lambda x, w, z: dml.convolution_integer(x, 7, w, z, **SLIDE),
        octets(2, 3, 5, 6),
        octets(4, 3, 2, 2),
        octets(4),
    ),
    (lambda a, b, z: dml.matmul_integer(a, 7, b, z), octets(3, 8), octets(8, 2), octets(2)),
    (
        lambda a, b, s: dml.quantized_linear_matmul(a, 0.01, 120, b, s, 130, 0.9, 128),
        *(octets(3, 8), octets(8, 4), CHANNELS / 3),
    ),
    (
        lambda x, w, s, b: dml.quantized_linear_convolution(x, 0.01, 120, w, s, 130, b, 2.1, 128),
        *(octets(2, 3, 5, 6), octets(4, 3, 2, 2), CHANNELS / 3, integers(4) * 99),
    ),
]

REFUSED = [
    (call("bit_count"), WHOLE),
    (call("negate"), octets(3)),
    (call("bit_shift_left"), WHOLE, WHOLE),
    (call("reinterpret", "int32", [8]), ROW),
    (call("reinterpret", "float32", [2, 4], [1, 2]), ROW),
    (call("lp_pooling", [2, 2], p=1.5), X),
    (call("resample", SIZES, LINEAR, [1, 1, 3, 3]), X),
    (call("resample", SIZES, LINEAR, [], [0.25] * 4, [0] * 4), X),
    (call("up_sample_2d", dml.Size2D(2, 2), LINEAR), octets(1, 1, 2, 2)),
    (call("grid_sample", in_pixels=True), X, noise(2, 3, 5, 2)),
    (call("roi_align", dml.ReduceFunction.MAX), *REGIONS),
    (call("roi_align", minimum_samples_per_output=2), *REGIONS),
    (call("rnn", activation_descs=[fused("GELU")]), *layer(1, 1)),
    (call("quantize_linear"), X, UNIT),
    (lambda a, z, b: dml.matmul_integer(a, z, b), octets(3, 8), octets(3), octets(8, 2)),
]


def last_operator(number):
    return f"{number}-{declare(*CASES[number]).operators[-1].kind}"


@pytest.mark.parametrize("number", range(len(CASES)), ids=last_operator)
def test_onnx_runtime_gives_the_same_result(number):
    network, *arrays = CASES[number]
    builder = declare(network, *arrays)
    print(*builder.operators, sep="\n")
    check_export(builder, feed(*arrays))


@pytest.mark.parametrize("number", range(len(REFUSED)))
def test_what_onnx_cannot_express_is_refused_by_name(number):
    builder = declare(*REFUSED[number])
    with pytest.raises(dml.UnsupportedError) as caught:
        dml.to_onnx(builder)
    assert str(builder.operators[-1]) in str(caught.value)


def test_every_writer_has_an_operator_and_a_case():
    assert WRITERS.keys() - OPERATORS.keys() == set()
    tried = {x.kind for case in [*CASES, *REFUSED] for x in declare(*case).operators}
    assert WRITERS.keys() - tried == set()


@pytest.mark.parametrize("dtype", ["int32", "uint64"])
def test_clamped_and_ignored_indices_are_exported_as_such(dtype):
    def network(x, indices):
        ones = x[:1, :2] * 0 + np.arange(6, dtype=np.float32).reshape(3, 2)
        return (
            dml.take(x, indices, 1, "clamp"),
            dml.gather_elements(x, indices, 0, "clamp"),
            dml.gather_nd(x, indices, out_of_range="clamp"),
            dml.scatter_elements(x, indices, ones, -1, "add", "ignore"),
            dml.scatter_nd(x, indices, ones[:, 1], out_of_range="ignore"),
        )

    x, indices = noise(4, 5), np.array([[4, -1], [-9, 7], [-4, 2]]).astype(dtype)
    builder = declare(network, x, indices, shapes=[["R", 5], [3, 2]])
    check_export(builder, feed(x, indices), feed(noise(6, 5), indices))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_functions_that_onnx_lacks_are_right_near_zero_and_at_the_extremes(dtype):
    def network(x):
        rounded = [dml.round(x, mode) for mode in ("toward_zero", "halves_away_from_zero")]
        return dml.log1p(x), dml.expm1(x), dml.atan2(x[:, None], x), *rounded

    sizes = [0, 1e-30, 3e-8, 2e-7, 1e-3, 0.49999997, 0.5, 1, 1.5, 2.5, 30, 2**23 + 1, 1e38, np.inf]
    with np.errstate(all="ignore"):
        x = np.array([np.nan, *sizes, *np.negative(np.float64(sizes))]).astype(dtype)
        wide = x.astype(np.float64)
        expected = [np.log1p(wide), np.expm1(wide), np.arctan2(wide[:, None], wide)]
        expected += [np.trunc(wide), np.trunc(wide + np.copysign(0.5, wide))]
        expected = [each.astype(dtype) for each in expected]
    results = open_session(dml.to_onnx(declare(network, x))).run(None, feed(x))
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, 4 * np.finfo(dtype).eps, 1e-37, strict=True)


def test_symmetric_padding_is_exported_at_symbolic_sizes():
    def network(x):
        return dml.padding(x, dml.PaddingMode.SYMMETRIC, 0, [0, 3], [0, 6 - x.shape[1]])

    builder = declare(network, noise(2, 4), shapes=[["N", "W"]])
    check_export(builder, feed(noise(2, 4)), feed(noise(0, 1)), feed(noise(1, 9)))
