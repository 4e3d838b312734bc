import numpy as np
import onnx
import pytest

import graphdsl as dml
from tests.onnx.support import assert_matches, parse
from tests.support import assert_close, noise

WEIGHTS = noise(3, 2)


def layer():
    return parse(
        """layer (float[N, 3] x) => (float[N, 2] y) {
            product = MatMul(x, w)
            y = Relu(product)
        }""",
        w=WEIGHTS,
    )


def refusal(model, **options):
    with pytest.raises(dml.UnsupportedError) as caught:
        dml.from_onnx(model, "reference", **options)
    return str(caught.value)


def test_an_imported_graph_is_an_ordinary_builder(device):
    builder, x = dml.from_onnx(layer(), device), noise(4, 3)
    assert (list(builder.inputs), list(builder.weights)) == (["x"], ["w"])
    builder.output("probe", builder.tensor("product") + 1)
    model = builder.build()
    model.bind({"w": -WEIGHTS})
    results = model.run({"x": x})
    assert_close(results["y"], np.maximum(x @ -WEIGHTS, 0))
    assert_close(results["probe"], x @ -WEIGHTS + 1)


def test_operators_are_named_after_the_values_that_they_give():
    names = [operator.name for operator in dml.from_onnx(layer(), "reference").operators]
    assert names == ["product/matmul", "y/activation_relu"]


def test_the_files_names_never_collide_with_made_up_ones():
    model = parse(
        """g (float[2] x) => (float[2] y) {
            y = Add(x, constant_2)
            "y/add" = Neg(y)
        }""",
        constant_2=np.float32([1, 2]),
        steps=np.int64([3]),
    )
    builder, x = dml.from_onnx(model, "reference"), np.float32([10, 20])
    assert builder.tensor("y").eval(x).tolist() == [11, 22]
    assert builder.tensor("y/add").eval(x).tolist() == [-11, -22]


def test_outputs_may_be_inputs_initializers_or_the_same_value(device):
    text = "g (float[2] x) => (float[2] x, float[2] w, float[2] y) { y = Identity(x) }"
    assert_matches(parse(text, w=np.float32([1, 2])), device, {"x": noise(2)})


def test_a_double_initializer_stays_double_beside_integers():
    text = "g (int64[2] i) => (double[2] y) { y = Gather(w, i) }"
    model = parse(text, w=np.array([1 + 1e-12, 2.0]))
    assert_matches(model, "reference", {"i": np.array([1, 0])}, tolerance=0)


def test_declared_output_and_inner_shapes_do_not_block_an_override():
    model = parse("g (float[1, 3] x) => (float[1, 3] y) <float[7, 7] t> { t = Neg(x) y = Abs(t) }")
    builder = dml.from_onnx(model, "reference", shapes={"x": ["N", 5]})
    assert_close(builder.build()(noise(2, 5)), abs(noise(2, 5)))


def test_an_override_of_a_named_dimension_holds_for_every_input():
    model = parse("g (float[B, 2] a, float[B] b) => (float[B] y) { y = Neg(b) }")
    assert dml.from_onnx(model, "reference", shapes={"a": [4, 2]}).inputs["b"].shape == (4,)


@pytest.mark.parametrize("name", ["None", "?", "-1", "DynamicDimension.0", "", -1])
def test_placeholder_dimensions_tie_nothing_together(device, name):
    model = parse("g (float[1, 1] x) => (float[1, 1] y) <float[9] t> { t = Neg(x) y = Abs(t) }")
    for dimension in model.graph.input[0].type.tensor_type.shape.dim:
        setattr(dimension, "dim_value" if name == -1 else "dim_param", name)
    assert_close(dml.from_onnx(model, device).build()(noise(2, 5)), abs(noise(2, 5)))


def test_real_names_tie_axes_together_even_if_they_are_not_identifiers():
    text = 'g (float["past + 1", "past + 1", past_1] x) => (float[] y) { y = Neg(x) }'
    rows, columns, other = dml.from_onnx(parse(text), "reference").inputs["x"].shape
    assert rows == columns != other


def test_an_input_that_is_given_a_value_is_known_at_build():
    model = parse("g (float[6] x, int64[2] s) => (float[] y) { y = Reshape(x, s) }")
    builder = dml.from_onnx(model, "reference", values={"s": [3, 2]})
    assert list(builder.inputs) == ["x"]
    assert builder.outputs["y"].shape == (3, 2)


def test_an_initializer_that_is_also_an_input_can_be_overridden():
    model = parse("g (float[2] x, float[2] w) => (float[2] y) { y = Add(x, w) }", w=noise(2))
    assert list(dml.from_onnx(model, "reference").inputs) == ["x"]
    assert list(dml.from_onnx(model, "reference", shapes={"w": [2]}).inputs) == ["x", "w"]
    fixed = dml.from_onnx(model, "reference", values={"w": [1, 2]})
    assert fixed.build()(np.zeros(2)).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": {"z": [1]}}, r"shapes names \['z'\], but the model's inputs are \['x'\]"),
        ({"values": {"w": 1}}, r"values names \['w'\]"),
        ({"shapes": [1, 3]}, "shapes must be a dict"),
        ({"shapes": {"x": [-1, 3]}}, "unnamed size"),
        ({"shapes": {"x": [1, 4]}}, "MatMul 'product'"),
        ({"values": {"x": "text"}}, "the value of 'x'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(dml.GraphDSLError, match=message):
        dml.from_onnx(layer(), "reference", **options)


def test_one_error_lists_every_unsupported_node():
    text = """g (float[2, 2] x, bool c, string[1] s) => (float[] y) {
        first = Det(x)
        between = Relu(first)
        second = Det(between)
        custom = com.example.Mystery(x)
        narrow = Cast<to = 19>(x)
        y = If(c) <
            then_branch = yes () => (float[] a) { a = Det(x) },
            else_branch = no () => (float[] b) { b = Identity(second) }>
    }"""
    lines = refusal(parse(text, domains=', "com.example": 1')).splitlines()
    assert [line.strip() for line in lines[1:]] == [
        "the element type string is not supported (the input 's')",
        "the operator Det is not supported (3 times: Det 'first', Det 'second', Det 'a' in If 'y')",
        "the operator com.example.Mystery is not supported (Mystery 'custom')",
        "the element type float8e5m2 is not supported (Cast 'narrow')",
    ]


def test_a_refusal_is_short_however_many_nodes_it_has():
    nodes = " ".join(f"d{n} = Det(x) m{n} = com.example.M{n}(x)" for n in range(500))
    text = f"g (float[2, 2] x) => (float[] d0) {{ {nodes} }}"
    lines = refusal(parse(text, domains=', "com.example": 1')).splitlines()
    assert lines[1].endswith("(500 times: Det 'd0', Det 'd1', Det 'd2', ...)")
    assert lines[11:] == ["  and 491 more reasons, in .refusals"]


@pytest.mark.parametrize(
    ("source", "ending"),
    [
        ("a = Identity(k)", "the data of 'k', which values= can fix (Unsqueeze 'y')"),
        ("a = Shape(x)", "varies with N, which shapes= can fix (Unsqueeze 'y')"),
        ("a = ArgMax(x)", "the data of 'x' (Unsqueeze 'y')"),
        ("t = Tile(x, k) a = Shape(t)", "the data of 'k', which values= can fix (Unsqueeze 'y')"),
    ],
)
def test_a_refusal_offers_only_a_remedy_that_can_work(source, ending):
    text = f"g (float[N] x, int64[1] k) => (float[] y) {{ {source} y = Unsqueeze(x, a) }}"
    assert refusal(parse(text)).endswith(ending)


@pytest.mark.parametrize(
    ("node", "opset", "message"),
    [
        ("Add(x)", 18, "it has 1 inputs, but must have at least 2"),
        ('Reshape(x, "")', 18, "the input 'shape' is missing"),
        ("Concat(x, x)", 18, "the attribute 'axis' is missing"),
        ("Flatten<axis = 1.5>(x)", 18, "the attribute 'axis' must be of type INT"),
        ("ReduceSum<axes = [0]>(x)", 13, "version 13 has no attribute 'axes'"),
        ("Neg(nowhere)", 18, "no input, initializer or earlier node gives the value 'nowhere'"),
        ("Erf(x)", 8, "opset 8 does not have this operator"),
        ("Add(x)", 6, "opset 6 cannot be converted to 7: it has 1 inputs"),
        ("Neg(x)", 999, "the model uses opset 999"),
    ],
)
def test_malformed_models(node, opset, message):
    assert message in refusal(parse(f"g (float[2] x) => (float[2] y) {{ y = {node} }}", opset))


def test_local_functions_nest_and_take_attributes_with_defaults(device):
    text = """g (float[N, 3] x) => (float[N, 3] y) {
        t = local.Twice<slope = 0.25>(x)
        y = local.Leak(t)
    }
    <domain: "local", opset_import: ["": 18]>
    Leak <alpha: float = 0.5> (x) => (y) { y = LeakyRelu<alpha: float = @alpha>(x) }
    <domain: "local", opset_import: ["": 18, "local": 1]>
    Twice <slope> (x) => (y) {
        t = local.Leak<alpha: float = @slope>(x)
        y = local.Leak<alpha: float = @slope>(t)
    }"""
    model = dml.from_onnx(parse(text, domains=', "local": 1'), device).build()
    assert model(np.float32([[-32, 0, 3]])).tolist() == [[-1, 0, 3]]


def test_a_function_that_calls_itself_is_refused():
    text = """g (float[3] x) => (float[3] y) { y = local.Again(x) }
    <domain: "local", opset_import: ["local": 1]> Again (x) => (y) { y = local.Again(x) }"""
    assert "its function calls itself" in refusal(parse(text, domains=', "local": 1'))


def test_an_operator_defined_as_a_function_keeps_symbolic_sizes(device):
    text = """g (float[N, 4] scores, int64[N] labels) => (float[N] loss) {
        loss = SoftmaxCrossEntropyLoss<reduction = "none">(scores, labels)
    }"""
    feeds = [{"scores": noise(n, 4), "labels": np.arange(n) % 4} for n in (1, 6)]
    assert_matches(parse(text), device, *feeds)


def test_a_network_is_included_twice_under_prefixes(device):
    builder, x = dml.GraphBuilder(device), noise(4, 3)
    given = builder.input("x", ["M", 3])
    left = dml.include_onnx(layer(), {"x": given}, prefix="left.")
    right = dml.include_onnx(layer(), {"x": -given}, prefix="right.")
    assert (builder.outputs, list(builder.weights)) == ({}, ["left.w", "right.w"])
    assert builder.tensor("right.y") is right["y"]
    assert_close((left["y"] - right["y"]).eval(x), x @ WEIGHTS)


def test_a_refused_inclusion_leaves_the_builder_as_it_was():
    builder = dml.GraphBuilder("reference")
    x, mine = builder.input("x", [2, 2]), builder.weight("w", noise(2, 2))
    model = parse("g (float[2, 2] x) => (float y) { t = Add(x, w) y = Det(t) }", w=noise(2))
    with pytest.raises(dml.UnsupportedError, match="Det"):
        dml.include_onnx(model, {"x": x})
    assert builder.operators == []
    assert builder.weights["w"] is mine


def test_inclusion_checks_its_inputs():
    x = dml.GraphBuilder("reference").input("x", [2, 3], "float16")
    with pytest.raises(dml.ArgumentError, match=r"no expression for the model's inputs \['x'\]"):
        dml.include_onnx(layer(), {})
    with pytest.raises(dml.ArgumentTypeError, match="must be an Expression"):
        dml.include_onnx(layer(), {"x": noise(2, 3)})
    with pytest.raises(dml.ArgumentTypeError, match=r"try .astype\('float32'\)"):
        dml.include_onnx(layer(), {"x": x})


def test_the_model_that_is_given_is_not_changed():
    model = layer()
    dml.from_onnx(model, "reference")
    assert onnx.printer.to_text(model) == onnx.printer.to_text(layer())
