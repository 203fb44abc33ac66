"""Quantized weights: how they are packed, the kernels that widen them, and the conversions of FP8."""
