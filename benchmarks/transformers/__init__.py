"""Transformers on the CPU, beside their peers: `python -m benchmarks.transformers`."""
