"""Measures quantized graphs on the samples, and chooses the layers that fall back to float."""
