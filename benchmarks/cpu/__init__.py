"""The CPU back end beside ONNX Runtime and OpenVINO: `python -m benchmarks.cpu`."""
