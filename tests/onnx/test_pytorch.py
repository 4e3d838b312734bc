import pickle
import sys

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16
from torch import nn

import graphdsl as dml
from tests.ops.checks import refused
from tests.support import assert_close, noise


class Tagger(nn.Module):
    """It has a tied weight, an unused one, and buffers in the state dict and outside it."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding, self.unused = nn.Embedding(10, 8), nn.Linear(2, 2)
        self.blocks = nn.Sequential(nn.Conv1d(8, 8, 3, padding=1), nn.BatchNorm1d(8), nn.Dropout())
        self.blocks[1].running_var.uniform_(0.5, 2)
        self.head = nn.Linear(8, 10, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("order", torch.randperm(8))
        self.register_buffer("ramp", torch.arange(8.0), persistent=False)

    def forward(self, ids):
        x = self.embedding(ids)[..., self.order] + self.ramp
        return {"logits": self.head(self.blocks(x.mT).mT), "embedded": x}


def assert_matches(model, module, ids):
    expected, results = module.eval()(ids), model.run({"ids": ids})
    assert list(results) == list(expected)
    for name, result in results.items():
        assert_close(result, expected[name].detach())


@pytest.mark.slow
def test_a_module_keeps_its_names_its_scopes_and_its_results():
    module, ids = Tagger(0), torch.tensor([[1, 2, 3], [9, 0, 4]])
    builder = dml.from_torch(module, (ids,), "cpu", {"ids": {0: "N", 1: "L"}})
    assert all(part.training for part in module.modules())
    dropped = {"head.weight", "blocks.1.num_batches_tracked"}
    assert set(builder.weights) == set(module.state_dict()) - dropped
    scopes = {".".join(x.scope) for x in builder.operators}
    assert (
        {"embedding", "blocks.0", "blocks.1", "head"}
        <= scopes
        <= dict(module.named_modules()).keys()
    )
    model = builder.build()
    assert list(map(str, model.inputs["ids"].sizes)) == ["N", "L"]
    assert_matches(model, module, ids)
    assert model.bind(Tagger(1).state_dict()) == ([], [])
    assert_matches(model, Tagger(1), ids.reshape(1, 6))


@pytest.mark.slow
def test_inputs_may_be_keywords_or_arrays_and_results_are_numbered():
    class Pair(nn.Module):
        def forward(self, a, factor, b):
            return a * factor, (a + b, a)

    a, b = np.float32([1, 2]), np.float32([3, 5])
    results = (
        dml.from_torch(Pair(), {"a": a, "factor": 2.0, "b": b}, "reference")
        .build()
        .run({"a": b, "b": a})
    )
    assert {x: y.tolist() for x, y in results.items()} == {
        "output_0": [6, 10],
        "output_1": [4, 7],
        "output_2": [3, 5],
    }
    assert list(dml.from_torch(nn.ReLU(), a, "reference").outputs) == ["output"]


@pytest.mark.slow
def test_an_argument_may_have_a_buffer_s_name_and_a_changing_buffer_is_warned_of():
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("x", torch.ones(2))

        def forward(self, x):
            return self.x.add_(x) * 2

    with pytest.warns(RuntimeWarning, match=r"changes the buffers \['x'\]"):
        builder = dml.from_torch(Total(), torch.ones(2), "reference")
    assert builder.build()([1, 2]).tolist() == [4, 6]


@pytest.mark.slow
def test_a_module_that_cannot_be_exported_is_refused_with_the_cause():
    with refused(dml.UnsupportedError, "cannot export the Linear", "same reduction dim"):
        dml.from_torch(nn.Linear(3, 4), torch.ones(2, 5), "reference")


@pytest.mark.slow
def test_what_is_no_module_is_refused():
    with refused(dml.ArgumentTypeError, "nn.Module"):
        dml.from_torch(torch.relu, torch.ones(2), "reference")


@pytest.mark.slow
def test_a_module_in_bfloat16_keeps_its_type():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU()).bfloat16()
    x = noise(3, 8, dtype=bfloat16)
    model = dml.from_torch(module, x, "reference").build()
    assert model.weights["0.weight"].dtype == model(x).dtype == bfloat16
    expected = module.float()(torch.tensor(x.astype(np.float32)))
    assert_close(model(x), expected.detach().numpy(), 1e-2)


def test_the_missing_exporter_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with refused(dml.MissingDependencyError, "pip install torch onnxscript"):
        dml.from_torch(nn.ReLU(), torch.ones(2), "reference")


@pytest.mark.slow
def test_an_entry_that_decides_a_shape_binds_only_with_its_own_value():
    class Head(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.randn(4))
            self.register_buffer("rows", torch.tensor(2))

        def forward(self, x):
            return x[: self.rows.item()] * self.scale

    module, x = Head(), torch.randn(3, 4)
    model, state = dml.from_torch(module, x, "reference").build(), Head().state_dict()
    module.load_state_dict(state)
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert each.bind(state) == ([], [])
        assert_close(each(x), module(x).detach())
        with refused(dml.ArgumentError, "'rows' cannot change", "decided a shape"):
            each.bind(state | {"rows": 1})
        assert each.bind(state | {"rows": 1}, strict=False).unexpected_keys == ["rows"]
