"""Every family of operators beside PyTorch, in search of the slowest."""
