"""RainFusion in other libraries. Import `diffusers` or `distributed` from here by name; neither loads the other."""
