import graphdsl as dml
from tests.support import build, noise


def test_shape_of_gives_the_sizes_of_each_run(device):
    model = build(device, lambda x: dml.shape_of(x[:, 1:]), ["N", "M", 3])
    assert model(noise(2, 5, 3)).tolist() == [2, 4, 3]
    assert model(noise(0, 1, 3)).tolist() == [0, 0, 3]


def test_a_scalar_has_an_empty_shape(device):
    sizes = build(device, dml.shape_of, [])(noise())
    assert (sizes.shape, sizes.dtype) == ((0,), "int64")
