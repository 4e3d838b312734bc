"""`quantize`, which copies a builder with its weights, and perhaps activations, as integers."""
