"""The NumPy back end: slow, unfused, and the oracle for the others."""
