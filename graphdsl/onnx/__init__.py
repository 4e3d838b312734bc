"""ONNX in and out. The `onnx` package is optional, and is imported on first use."""
