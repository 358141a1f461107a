"""The NPU's Python side. Importing it registers the routes and steps, which need torch_npu only when called."""

from . import attend_8bit, attend_backward, dense, means_backward, steps  # noqa: F401
