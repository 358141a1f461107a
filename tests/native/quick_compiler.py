"""Stands in for c++ in tests that are about where things go, and that build the same sources several times.

It does not optimise, and it compiles each translation unit once: every build still preprocesses its own copy of the
sources, and reuses an object only if the result is the same but for paths.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

cache, arguments = Path(sys.argv[1]), [*sys.argv[2:], "-O0"]
if "-c" not in arguments or "-o" not in arguments:
    os.execvp("c++", ["c++", *arguments])

output = Path(arguments[arguments.index("-o") + 1])
if failed := subprocess.call(["c++", *arguments, "-E", "-P"]):  # this also writes the list of headers
    sys.exit(failed)
flags = [argument for argument in arguments if argument.startswith(("-m", "-f", "-std"))]
cached = cache / hashlib.sha256(repr(flags).encode() + re.sub(rb'"/[^"\n]*/', b'"', output.read_bytes())).hexdigest()
if not cached.exists():
    if failed := subprocess.call(["c++", *arguments]):
        sys.exit(failed)
    os.replace(shutil.copyfile(output, f"{cached}.{os.getpid()}"), cached)
shutil.copyfile(cached, output)
