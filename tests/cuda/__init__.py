import os

EXHAUSTIVE = bool(os.environ.get("TEST_EVERY_KERNEL"))  # by `make test-kernels`
