"""Sparse attention in other libraries' models. `diffusers` and `distributed` are imported from here by name."""
