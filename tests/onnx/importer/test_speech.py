"""Two published speech synthesisers against ONNX Runtime, at several lengths from one build."""

import numpy as np
import onnx
import pytest

import graphdsl as dml
from benchmarks.speech import piper_file, utterance
from models import hub
from tests.onnx.support import assert_matches, onnx_runtime
from tests.support import assert_close, missing, noise


def downloaded(fetch, *arguments):
    try:
        return fetch(*arguments)
    except dml.GraphDSLError as error:
        return missing(str(error))


@pytest.mark.slow
def test_piper():
    batch = {
        "input": np.vstack([utterance(20)["input"], utterance(21)["input"][:, :20]]),
        "input_lengths": np.int64([20, 13]),
        "scales": np.float32([0, 1.3, 0]),
    }
    feeds = [*map(utterance, (1, 4, 17, 100)), batch]
    assert_matches(downloaded(piper_file), "cpu", *feeds, tolerance=1e-4)


@pytest.mark.exhaustive
def test_kokoro():
    """It takes the phase of bins that hold only rounding error, so no two engines agree past that.

    So the network is compared in two halves, and both engines' second half gets one spectrum.
    """
    path = downloaded(hub.fetch, "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx", "")
    model = onnx.load(path)
    (transform,) = (x for x in model.graph.node if x.op_type == "STFT")
    spectrum, pitch = transform.output[0], "/decoder/decoder/Unsqueeze_output_0"
    model.graph.output.extend(onnx.ValueInfoProto(name=x) for x in (spectrum, pitch))
    oracle = onnx_runtime(model)
    transform.output[0] = model.graph.output[1].name = "own"
    shape = [1, "frames", 11, 2]
    model.graph.input.append(onnx.helper.make_tensor_value_info(spectrum, 1, shape))
    built = dml.from_onnx(model, "cpu").build()
    for length in (6, 14):
        tokens = np.random.default_rng(length).integers(1, 170, length)
        feed = {"input_ids": np.pad(tokens, 1)[None], "style": noise(1, 256) / 50}
        feed["speed"] = np.float32([1])
        expected = oracle(feed)
        results = built.run({**feed, spectrum: expected[spectrum]})
        assert_close(results[pitch], expected[pitch], 1e-4)
        # These are sines of a running sum of the pitch, which reaches thousands of radians.
        assert_close(results["own"], expected[spectrum], 1e-2)
        assert_close(results["waveform"], expected["waveform"], 1e-4)
