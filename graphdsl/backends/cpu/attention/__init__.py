"""The kernel template for fused attention."""
