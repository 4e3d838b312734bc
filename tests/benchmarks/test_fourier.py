import pytest

from benchmarks import fourier


@pytest.mark.slow
@pytest.mark.needs("onnxruntime")
def test_a_length_has_a_row_for_real_and_for_complex_numbers(capsys):
    assert fourier.main(["--lengths", "16", "--threads", "1", "--rounds", "1"]) == 0
    assert capsys.readouterr().out.count("| 8192 x 16, ") == 2
