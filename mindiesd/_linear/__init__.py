"""The 8-bit products of quantised layers."""
