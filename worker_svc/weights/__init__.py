"""Readers of weights. Each format becomes the one description in `matrix.py`, which is all that a device sees."""
