"""A compiler launcher for CMake, so that the tests of packaging need not compile the same sources again and again.

    quick_compiler.py record FOLDER c++ ...   compiles as usual, and keeps a copy of the object (for `make install`)
    quick_compiler.py reuse FOLDER c++ ...    takes the object from FOLDER, or compiles it without optimising

Every build still preprocesses its own copy of the sources. An object is reused only if the result is the same but for
paths.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path


def run(*command):
    if failed := subprocess.call(command):
        sys.exit(failed)


mode, folder, *command = sys.argv[1:]
output = Path(command[command.index("-o") + 1])
run(*command, "-O0", "-E", "-P")  # this also writes the list of headers
flags = [argument for argument in command if argument.startswith(("-m", "-f", "-std"))]
key = hashlib.sha256(repr(flags).encode() + re.sub(rb'"/[^"\n]*/', b'"', output.read_bytes())).hexdigest()
kept = Path(folder, key)
if mode == "reuse" and kept.exists():
    shutil.copyfile(kept, output)
else:
    run(*command, *(["-O0"] if mode == "reuse" else []))
    os.replace(shutil.copyfile(output, f"{kept}.{os.getpid()}"), kept)
