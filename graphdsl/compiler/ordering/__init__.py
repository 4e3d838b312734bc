"""Parallel scans, sorts and scatters, written with maps, reductions and updates."""
