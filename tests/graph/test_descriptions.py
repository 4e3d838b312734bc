import numpy as np
import pytest

import graphdsl as dml
from tests.ops.checks import refused

SIZES = [2, 3, 4, 5]
OWNED, PLAIN = dml.TensorFlags.OWNED_BY_DML, dml.TensorFlags.NONE
INTERLEAVED = dml.TensorPolicy.interleaved_channel


@pytest.mark.parametrize(
    ("arguments", "keywords", "expected"),
    [
        ([SIZES], {}, (PLAIN, None, 480, 0)),
        ([OWNED, tuple(SIZES)], {}, (OWNED, None, 480, 0)),
        ([SIZES, dml.TensorPolicy.default], {}, (PLAIN, None, 480, 0)),
        ([OWNED, SIZES, INTERLEAVED], {}, (OWNED, [60, 1, 15, 3], 480, 0)),
        ([SIZES], {"tensor_policy": INTERLEAVED}, (PLAIN, [60, 1, 15, 3], 480, 0)),
        ([SIZES, [3, 1, 0, 0]], {}, (PLAIN, [3, 1, 0, 0], 24, 0)),
        ([OWNED, SIZES, [3, 1, 0, 0], 32, 16], {}, (OWNED, [3, 1, 0, 0], 32, 16)),
        ([], {"sizes": np.array(SIZES), "flags": OWNED}, (OWNED, None, 480, 0)),
    ],
)
def test_every_form_of_tensor_desc(arguments, keywords, expected):
    desc = dml.TensorDesc(dml.TensorDataType.FLOAT32, *arguments, **keywords)
    assert (desc.data_type, desc.sizes) == (dml.TensorDataType.FLOAT32, SIZES)
    room = desc.total_tensor_size_in_bytes, desc.guaranteed_base_offset_alignment
    assert (desc.flags, desc.strides, *room) == expected


def test_a_buffer_is_whole_words():
    assert dml.TensorDesc(dml.UINT8, [5]).total_tensor_size_in_bytes == 8


def test_a_tensor_desc_cannot_be_changed():
    desc = dml.TensorDesc(dml.FLOAT32, SIZES)
    desc.sizes.append(6)
    with pytest.raises(AttributeError):
        desc.sizes = [1]
    assert desc.sizes == SIZES


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ([], "fit no form"),
        ([OWNED, [2], [1], 8, 0, 0], "fit no form"),
        ([[2, 3], [1]], "need 2 strides"),
        ([[2], [-1]], "strides [-1] must not be negative"),
        ([PLAIN, [4], [2], 16, 0], "reaches 28 bytes"),
        ([[2], INTERLEAVED], "channel axis"),
        ([[-1, 3]], 'such as "N"'),
        ([[None, 3]], 'such as "N"'),
        ([["batch size"]], "identifier"),
    ],
)
def test_impossible_descriptions_are_refused(arguments, phrase):
    with refused(dml.GraphDSLError, phrase):
        dml.TensorDesc(dml.FLOAT32, *arguments)


@pytest.mark.parametrize("dtype", [np.int16, np.dtype(">i2"), "int16", dml.TensorDataType.INT16])
def test_a_type_may_be_spelt_in_several_ways(dtype):
    assert dml.TensorDesc(dtype, [1]).data_type is dml.TensorDataType.INT16


@pytest.mark.parametrize("dtype", [None, "float33", complex, str, (np.float32, -1)])
def test_other_types_are_refused(dtype):
    with refused(dml.ArgumentTypeError, "is not a float, integer or bool type"):
        dml.TensorDesc(dtype, [1])


def test_only_unambiguous_members_are_exported_alone():
    assert dml.ACTIVATION_RELU is dml.OperatorType.ACTIVATION_RELU
    assert not hasattr(dml, "NONE")
