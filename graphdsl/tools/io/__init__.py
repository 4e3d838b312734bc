"""Conversions between Pillow's images and arrays."""
