import numpy as np
import pytest

from tests.onnx.importer.converters.microsoft import assert_refused, check, int32
from tests.support import noise

X, SKIP = noise(2, 3, 8), noise(2, 3, 8, seed=1)
GAMMA, BETA, BIAS = noise(3, 8)


def test_the_gelus():
    check("Gelu", X=X)
    check("BiasGelu", A=X, B=BIAS)
    check("FastGelu", X=X)
    check("FastGelu", X=X, bias=BIAS)
    check("QuickGelu", X=X)
    check("QuickGelu", X=X, alpha=0.6)


def test_simplified_layer_normalization():
    name = "SimplifiedLayerNormalization"
    check(name, X=X / 300, scale=GAMMA)
    check(name, "Y inv_std_var", X=X, scale=noise(3, 8), axis=1, epsilon=0.5, stash_type=1)
    check(name, X=np.float16(X * 200), scale=np.float16(GAMMA), tolerance=1e-3)


@pytest.mark.parametrize("skip", [SKIP, SKIP[:1], SKIP[0]], ids=["whole", "one", "matrix"])
@pytest.mark.parametrize("name", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_skip_normalizations(name, skip):
    given = {"input": X / 300, "skip": skip / 300, "gamma": GAMMA}
    check(name, **given)
    given |= {} if "Simplified" in name else {"beta": BETA}
    check(name, "output input_skip_bias_sum", **given, bias=BIAS, epsilon=0.3)
    assert_refused("inv_std_var", name, "output inv_std_var", **given)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"segment_ids": int32([0, 1, 1], [1, 0, 0]), "segment_embedding": noise(2, 8)},
        {"mask": int32([1, 1, 0], [0, 0, 1]), "mask_index_type": 1, "epsilon": 0.2},
        {"position_ids": int32([4, 0, 2], [1, 1, 3])},
        {"position_ids": int32([4, 0, 2])},
    ],
)
def test_embed_layer_normalization(options):
    check(
        "EmbedLayerNormalization",
        "output mask_index embedding_sum",
        input_ids=int32([3, 8, 0], [1, 1, 7]),
        word_embedding=noise(9, 8),
        position_embedding=noise(5, 8),
        gamma=GAMMA,
        beta=BETA,
        **options,
    )


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "Relu", "B": noise(6), "Z": noise(2, 6, 3, 4)},
        {"activation": "Tanh", "pads": [1, 0, 2, 1], "strides": [2, 1], "dilations": [1, 2]},
        {"activation": "Sigmoid", "auto_pad": "SAME_LOWER", "kernel_shape": [3, 3]},
        {"activation": "LeakyRelu", "activation_params": [0.3]},
        {"activation": "Clip", "activation_params": [-0.5, 2.0]},
        {"activation": "HardSigmoid", "activation_params": [0.1, 0.4]},
        {"Z": noise(2, 6, 3, 4)},
    ],
)
def test_fused_conv(options):
    check("FusedConv", X=noise(2, 4, 5, 6), W=noise(6, 2, 3, 3), group=2, **options)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        *((name, "") for name in ["Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"]),
        *((name, "alpha") for name in ["Elu", "LeakyRelu", "ThresholdedRelu"]),
        *((name, "alpha beta") for name in ["HardSigmoid", "ParametricSoftplus", "ScaledTanh"]),
        ("Selu", "alpha gamma"),
    ],
)
def test_fused_gemm(activation, parameters):
    options = {f"activation_{x}": 0.3 + place for place, x in enumerate(parameters.split())}
    options |= {"transA": 1, "transB": 1, "alpha": 0.7, "beta": 1.5, "C": noise(5)}
    check("FusedGemm", A=noise(4, 3), B=noise(5, 4), activation=activation, **options)


def test_an_activation_or_a_parameter_that_is_not_known_is_refused():
    given = {"A": noise(3, 3), "B": noise(3, 3)}
    assert_refused("'Mish'", "FusedGemm", **given, activation="Mish")
    assert_refused("activation_beta", "FusedGemm", **given, activation="Elu", activation_beta=1.0)
    assert_refused("takes the parameters", "FusedGemm", **given, activation="Elu")


@pytest.mark.parametrize("flags", range(16))
def test_fused_matmul(flags):
    names = ["transA", "transB", "transBatchA", "transBatchB"]
    options = {name: flags >> bit & 1 for bit, name in enumerate(names)}
    check("FusedMatMul", A=noise(3, 3, 3, 3), B=noise(3, 3, 3, 3, seed=1), alpha=0.5, **options)


def test_fused_matmul_does_not_transpose_a_vector():
    check("FusedMatMul", A=noise(4), B=noise(2, 5, 4), transA=1, transB=1)
