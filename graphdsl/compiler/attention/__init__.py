"""Finds attention among the primitives, and prepares it for a back end's fused kernel."""
