"""The CUDA back end beside PyTorch: `python -m benchmarks.gpu`."""
