import numpy as np
import pytest

from tests.onnx.importer.converters.comparison import assert_matches_peer
from tests.support import noise


@pytest.mark.parametrize(
    ("opset", "constants", "attributes"),
    [(17, [], {}), (17, [4], {"axis": 2, "inverse": 1}), (20, [], {}), (20, [16, 0], {})],
)
def test_dft_has_each_versions_default_axis(opset, constants, attributes):
    x = noise(3, 8, 6, 2)
    assert_matches_peer("DFT", opset, [x], constants, device="reference", **attributes)


@pytest.mark.parametrize("shape", [(2, 50, 1), (2, 50)])
@pytest.mark.parametrize("constants", [[4, np.float32(np.hanning(16))], [7, None, 20]])
def test_stft_takes_a_window_or_a_length(shape, constants):
    assert_matches_peer("STFT", 17, [noise(*shape)], constants, device="reference")


def test_the_step_of_stft_may_come_from_data():
    assert_matches_peer("STFT", 17, [noise(2, 50, 1), np.array(7)], [None, 20])
