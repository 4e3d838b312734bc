import pickle
import runpy

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import graphdsl as dml
from graphdsl.builder import graph_of
from graphdsl.runtime.model import engine_of
from tests.support import noise
from tests.tools.script.test_script import assert_passes_ruff


def declare():
    builder = dml.GraphBuilder("reference")
    x = builder.input("x", ["N", 4])
    shared = builder.weight("shared", noise(4))
    with builder.scope("layers"):
        for i in range(2):
            with builder.scope(i):
                with builder.scope("mlp.up"):
                    x = x @ builder.weight("weight", noise(4, 4, seed=i))
                x = dml.activation_relu(x + builder.weight("bias", shape=[4]), name="act") * shared
    builder.output("y", -x)
    return builder


WEIGHTS = {
    "shared": (),
    "layers.0.mlp.up.weight": ("layers", "0", "mlp", "up"),
    "layers.0.bias": ("layers", "0"),
    "layers.1.mlp.up.weight": ("layers", "1", "mlp", "up"),
    "layers.1.bias": ("layers", "1"),
}
OPERATORS = [x for i in "01" for x in [("layers", i, "mlp", "up")] + [("layers", i)] * 3] + [()]


def assert_has_the_scopes(model):
    network = engine_of(model).network
    assert {x.name: x.scope for x in network.inputs + network.weights} == WEIGHTS | {"x": ()}
    assert [x.scope for x in network.operators] == OPERATORS


def test_scopes_nest_and_prefix_names_as_a_state_dict_does():
    builder = declare()
    assert_has_the_scopes(builder.build())
    assert builder.operators[0].name == "layers.0.mlp.up.matmul_0"
    assert builder.tensor("layers.1.act").name == "layers.1.act"


def test_inputs_and_outputs_are_prefixed_so_that_those_of_two_layers_do_not_collide():
    builder = dml.GraphBuilder("reference")
    for name in "ab":
        with builder.scope(name):
            builder.output("y", builder.input("x", []) + 1)
    assert builder.build().run({"a.x": 1, "b.x": 2}) == {"a.y": 2, "b.y": 3}


def test_a_scope_ends_when_its_block_fails():
    builder = dml.GraphBuilder("reference")
    with pytest.raises(dml.ShapeError, match=r"'head\.sum'"), builder.scope("head"):
        dml.add(builder.input("a", [2]), builder.input("b", [3]), name="sum")
    assert builder.input("x", [1]).name == "x"


@pytest.mark.parametrize("name", ["", "a..b", "a.", None, 1.5, True, "a." * 64 + "a"])
def test_a_bad_scope_is_refused(name):
    with pytest.raises(dml.GraphDSLError):
        dml.GraphBuilder("reference").scope(name)


def test_scopes_survive_saving():
    assert_has_the_scopes(pickle.loads(pickle.dumps(declare().build())))


def test_scopes_survive_onnx():
    assert_has_the_scopes(dml.from_onnx(dml.to_onnx(declare()), "reference").build())


def test_scopes_and_unbound_weights_survive_a_script(tmp_path):
    dml.to_script(declare(), tmp_path / "network.py")
    copy, model = runpy.run_path(str(tmp_path / "network.py"))["build"](), declare().build()
    assert_has_the_scopes(copy)
    assert "layers.1.act" in [x.name for x in engine_of(copy).network.operators]
    for each in (copy, model):
        each.bind({"layers.0.bias": noise(4), "layers.1.bias": noise(4, seed=1)})
    np.testing.assert_array_equal(copy.to("reference")(noise(3, 4)), model(noise(3, 4)))
    assert_passes_ruff(tmp_path)


def one_node(name, metadata=None):
    node = helper.make_node("Mul", ["x", "w"], ["y"], name)
    helper.set_metadata_props(node, metadata or {})
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, [2]) for n in "xy")
    graph = helper.make_graph([node], "g", [x], [y], [numpy_helper.from_array(noise(2), "w")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])


@pytest.mark.parametrize(
    ("name", "listed", "scope"),
    [
        ("/layer1/layer1.0/conv1/Conv", None, "layer1.0.conv1"),
        ("/features/features.0/features.0.1/Conv", None, "features.0.1"),
        ("/encoder/layer.3/attention/Mul_1", None, "encoder.layer.3.attention"),
        ("model/dense/MatMul;model/dense/BiasAdd", None, "model.dense"),
        ("/Mul", None, ""),
        ("node_mul", "['', 'blocks.2', 'blocks.2.mlp', 'mul']", "blocks.2.mlp"),
        ("node_mul", "['', 'mul']", ""),
    ],
)
def test_imported_nodes_take_their_scopes_from_their_metadata_or_their_names(name, listed, scope):
    builder = dml.from_onnx(one_node(name, listed and {"pkg.torch.onnx.name_scopes": listed}))
    ((operator,), (weight,)) = builder.operators, graph_of(builder).sources("weight")
    assert (".".join(operator.scope), weight.scope, weight.name) == (scope, operator.scope, "w")


def test_an_included_model_goes_inside_the_current_scope():
    builder = dml.GraphBuilder("reference")
    x = builder.input("x", [2])
    with builder.scope("backbone"):
        y = dml.include_onnx(one_node("/stem/Mul"), {"x": x})["y"]
    assert builder.tensor("backbone.y") is y
    assert list(builder.weights) == ["backbone.w"]
    assert builder.operators[0].scope == ("backbone", "stem")


def test_a_weight_declared_by_its_shape_is_bound_after_the_build(device):
    builder = dml.GraphBuilder(device)
    with builder.scope("fc"):
        weight = builder.weight("weight", shape=[3, 2])
        assert builder.weight("weight", shape=(3, 2), dtype="float32") is weight
    builder.output("y", builder.input("x", ["N", 3]) @ weight)
    model = builder.build()
    with pytest.raises(dml.ArgumentError, match=r"fc\.weight"):
        model(np.eye(3))
    model.bind({"fc.weight": noise(3, 2)})
    np.testing.assert_array_equal(model(np.eye(3)), noise(3, 2))


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [({}, "either"), ({"array": [1], "shape": [1]}, "either"), ({"shape": ["N"]}, "known sizes")],
)
def test_a_weight_needs_values_or_known_sizes(arguments, complaint):
    with pytest.raises(dml.GraphDSLError, match=complaint):
        dml.GraphBuilder("reference").weight("w", **arguments)


def test_a_scope_with_no_prefix_only_groups():
    builder = dml.GraphBuilder("reference")
    with builder.scope("a"), builder.scope("b", prefix=False), builder.scope("c"):
        assert dml.negate(builder.input("x", [2]), name="y").name == "a.c.y"
    assert builder.operators[0].scope == ("a", "b", "c")


def test_an_imported_weight_keeps_its_name_and_its_scope_in_a_script(tmp_path):
    dml.to_script(dml.from_onnx(one_node("/layer1/conv/Mul")), tmp_path / "network.py")
    network = engine_of(runpy.run_path(str(tmp_path / "network.py"))["build"]("reference")).network
    assert [(x.name, x.scope) for x in network.weights] == [("w", ("layer1", "conv"))]
    assert [x.scope for x in network.operators] == [("layer1", "conv")]
    assert_passes_ruff(tmp_path)
