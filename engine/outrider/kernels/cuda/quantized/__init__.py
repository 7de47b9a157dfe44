"""Quantized matrices, which stay packed on the device and are dequantized in registers."""
