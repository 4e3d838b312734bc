"""Devices, built models and the data that they are called with."""
