"""Brings sparse layers into an unmodified `torch.nn.Module`: finds its attention, wraps it, and follows its calls."""
