"""The samples' commands through CuPy, on real pictures, against the CPU."""

import numpy as np
import pytest

from graphdsl.tools.images import read_picture, resize, write_picture
from models import generate, mnist, squeezenet, style_transfer
from models.command_line import DATA, run_timed
from tests.models import tiny_llama
from tests.support import assert_close, published_folder


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("float16", 1e-2)])
@pytest.mark.parametrize(
    ("sample", "answer"), [(mnist, "Digit: 7"), (squeezenet, " cat"), (style_transfer, "(64x48)")]
)
def test_a_sample_agrees_with_the_cpu(
    cupy_device, sample, answer, precision, tolerance, tmp_path, monkeypatch, capsys
):
    def run_and_keep(builder, precision, batch):
        results.append(result := run_timed(builder, precision, batch))
        sources.append("".join(x.source for x in builder.build(precision=precision).kernels))
        return result

    results, sources, arguments = [], [], ["--precision", precision]
    if sample is not mnist:
        published_folder()
    if sample is style_transfer:
        write_picture(small := tmp_path / "cat.png", resize(read_picture(DATA / "cat.png"), 48, 64))
        arguments += [str(small), "--output", str(tmp_path / "painted.png")]
    monkeypatch.setattr(sample, "run_timed", run_and_keep)
    for device in ("cuda", "cpu"):
        assert sample.main([*arguments, "--device", device]) == 0
        printed = capsys.readouterr().out
        assert f"Device: {device} (" in printed
        assert answer in printed
    assert ("struct TensorMicrokernel" in sources[0]) == (precision == "float16")
    assert np.isfinite(results[0]).all()
    assert_close(*results, tolerance)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("float16", 1e-2)])
def test_the_language_model_agrees_with_the_reference(cupy_device, precision, tolerance, tmp_path):
    checkpoint = tiny_llama.write(tmp_path)
    ours = generate.load(checkpoint, cupy_device, precision).create_context()
    reference = generate.load(checkpoint, "reference").create_context()
    for tokens in ([5, 200, 31, 7, 99], [3], [64], [18, 2]):
        assert_close(ours(tokens), reference(tokens), tolerance)
