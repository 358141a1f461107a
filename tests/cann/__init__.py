"""Builds the stand-in for CANN, and lets a process that runs on it look inside."""

import ctypes
import importlib.metadata
import json
import os
import re
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
LIBRARIES = ("hccl", "ascendcl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel", "nnopbase", "opapi")


def torch_npu_folder():
    return Path(importlib.metadata.distribution("torch_npu").locate_file("torch_npu"))


def _unimplemented_functions():
    """Weak definitions of all that torch_npu links to, which fail loudly unless the stand-in has its own."""
    root = torch_npu_folder()
    binaries = [*root.glob("_C.*.so"), *root.glob("lib/*.so")]
    listing = subprocess.run(["nm", "-D", "--undefined-only", *binaries], capture_output=True, text=True, check=True)
    names = sorted(set(re.findall(r"U ((?:acl|rt|Msprof|Hccl)\w+)$", listing.stdout, re.MULTILINE)))
    template = 'extern "C" __attribute__((weak)) int {0}() {{ return std::fputs("stand-in lacks {0}\\n", stderr), 1; }}'
    return "\n".join(["#include <cstdio>", *map(template.format, names)])


def build(folder, *options):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "unimplemented.cpp").write_text(_unimplemented_functions())
    # One translation unit compiles fastest.
    (folder / "all.cpp").write_text("".join(f'#include "{path}"\n' for path in sorted(HERE.glob("*.cpp"))))
    flags = ["-std=c++20", "-c", "-fPIC", "-fno-semantic-interposition", "-Wall", "-Wextra", "-Werror", *options]
    subprocess.run(["g++", *flags, "all.cpp", "unimplemented.cpp"], cwd=folder, check=True)
    return _link(folder, folder)


def as_cann_8_5(built, folder):
    """The same objects without the block-sparse functions. Run it with STAND_IN_CANN=8.5."""
    (folder / "exports").write_text("{ local: aclnnBlockSparseAttention*; };")
    return _link(built, folder, "-Wl,--version-script=exports")


def _link(built, folder, *options):
    objects = [built / name for name in ("all.o", "unimplemented.o")]
    subprocess.run(["g++", "-shared", *objects, *options, "-o", "stand_in.so"], cwd=folder, check=True)
    for name in LIBRARIES:
        (folder / f"lib{name}.so").unlink(missing_ok=True)
        (folder / f"lib{name}.so").symlink_to("stand_in.so")
    return folder


def environment(folder, **settings):
    """For a child process, since the loader reads its search path only at start."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("ASCEND_")}
    search_path = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    return inherited | {"LD_LIBRARY_PATH": search_path, "CANN_STAND_IN": str(folder)} | settings


def is_950():
    return os.environ.get("STAND_IN_CHIP", "").startswith("Ascend950")


def in_use():
    return "CANN_STAND_IN" in os.environ


class Controls:
    def __init__(self):
        self._library = ctypes.CDLL("libopapi.so")
        self._library.stand_in_state.restype = self._library.stand_in_take_launches.restype = ctypes.c_char_p

    def state(self):
        return json.loads(self._library.stand_in_state())

    def fail(self, point, nth=1):
        self._library.stand_in_fail(point.encode(), nth)

    def hold_launch(self, calls, milliseconds):
        self._library.stand_in_hold_launch(calls, milliseconds)

    def take_launches(self):
        """The name and the bytes moved of each aclnn launch since the last call."""
        lines = self._library.stand_in_take_launches().decode().splitlines()
        return [(name, int(size)) for name, size in map(str.split, lines)]

    def only_count(self, on):
        self._library.stand_in_only_count(on)

    def pretend_to_capture(self, on):
        import torch

        torch.npu.synchronize()
        status = self._library.stand_in_pretend_to_capture(on)
        assert status == 0, f"the capture ends with status {status}: a stream was forked and never joined"

    def lack_float32_softmax(self, on):
        self._library.stand_in_lack_float32_softmax(on)

    def set_workspace_size(self, size):
        self._library.stand_in_set_workspace_size(ctypes.c_uint64(size))

    def counting(self, only=False):
        from . import host_aten  # it imports torch_npu, which only a process on the stand-in can

        return host_aten.counting(only)

    def assert_no_leaks(self):
        leaks = self.state()["leaks"]
        assert not any(leaks.values()), leaks
