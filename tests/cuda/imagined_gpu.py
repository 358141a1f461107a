"""A driver for Triton under which launches on CPU tensors compile for a GPU, and are noted instead of run."""

import re
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget

from mindiesd._cuda import support

from ..helpers import run

# What one program may have, in KiB.
SHARED_MEMORY = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99, "gfx942": 64}


class Launch(NamedTuple):
    kernel: tuple  # Triton's metadata
    binary: bytes
    grid: tuple
    arguments: tuple

    def spilled_bytes(self):
        """Of each thread."""
        if self.kernel.target.backend == "hip":  # the code object's notes are MessagePack, in which 0 is one byte
            value = self.binary.partition(b".private_segment_fixed_size")[2]
            return int.from_bytes(value[1 : 1 + 2 ** (value[0] - 0xCC)], "big") if value[0] >= 0xCC else value[0]
        return int(re.search(r"STACK:(\d+)", self.inspect("-res-usage"))[1])

    def inspect(self, option):
        tools = Path(triton.__file__).parent / "backends/nvidia/bin"
        with tempfile.NamedTemporaryFile() as file:
            file.write(self.binary)
            file.flush()
            return run(tools / "cuobjdump", option, file.name, env={"PATH": tools}).stdout


class Driver:
    """Triton itself refuses a kernel that needs more shared memory than the driver reports."""

    def __init__(self, name):
        self.name, self.utils, self.launches = name, self, []

    def get_current_device(self):
        return self.name

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("hip", self.name, 64) if "gfx" in self.name else GPUTarget("cuda", int(self.name[3:]), 32)

    def get_device_properties(self, device):
        return {"max_shared_mem": SHARED_MEMORY[self.name] * 1024}

    def load_binary(self, name, binary, shared, device):
        most_threads = (1024,) if support.triton_version() >= (3, 4) else ()
        return name, binary, 0, 0, *most_threads

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        assert metadata.num_warps * metadata.target.warp_size <= 1024

        def note(*call):
            arguments = call[-len(source.fn.params) :]
            self.launches.append(Launch(metadata, call[4], call[:3], arguments))

        return note


# Triton keeps compiled kernels by device, and with them their launchers.
DRIVERS = {name: Driver(name) for name in SHARED_MEMORY}


@contextmanager
def launches_on(name):
    DRIVERS[name].launches = []
    config = triton.runtime.driver
    with (
        patch.object(config, "_active" if hasattr(config, "_active") else "active", DRIVERS[name]),
        patch.object(support, "architecture", lambda device: name),
        patch.dict("mindiesd._cuda.kernels.rows._launchers", clear=True),
    ):
        yield DRIVERS[name].launches
