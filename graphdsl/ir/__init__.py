"""Sizes, scalar expressions, the primitives, and their NumPy interpreter."""
