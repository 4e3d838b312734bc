"""From a graph of primitives to a Plan, one pass a file."""
