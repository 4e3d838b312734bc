"""Conveniences around the library."""
