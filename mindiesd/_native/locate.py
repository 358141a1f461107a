"""Picks the folder of libraries that fits the running torch, as MINDIESD_LOAD directs."""

import hashlib
import json
import os
import tempfile
from pathlib import Path

from ..utils.log import logger
from . import stamp
from .target import Target

_HERE = Path(__file__).resolve().parent
PREBUILT = _HERE / "prebuilt"
# A wheel carries its sources; an editable install uses the checkout's.
SOURCES = _HERE / "source" if (_HERE / "source").is_dir() else _HERE.parents[1]


def cache_root() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("MINDIESD_CACHE_DIR") or Path(user_cache, "mindiesd")).absolute()


def _cache_folder(kind: str, key: object) -> Path:
    return cache_root() / f"{kind}-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:16]}"


def _build_once(output: Path, work: Path | None, target: Target, wanted: stamp.Stamp, reason: str) -> Path:
    if stamp.mismatch(output, wanted) is None:
        return output
    from filelock import FileLock

    from .builder import BuildError, build

    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(output.with_suffix(".lock")):
            # Another process may have built it while this one waited.
            if stamp.mismatch(output, wanted) is not None:
                logger.warning("%s. Building once into %s ...", "; ".join(stamp.damage(output)) or reason, output)
                with tempfile.TemporaryDirectory() as temporary:
                    build(SOURCES, target, work or Path(temporary), output)
    except OSError as error:
        raise BuildError(f"cannot build into {output}: {error}. Set MINDIESD_CACHE_DIR to a writable folder.") from None
    return output


def library_folder(target: Target) -> Path:
    mode = os.environ.get("MINDIESD_LOAD") or "auto"
    if mode not in ("auto", "release", "dev"):
        raise ImportError(f"MINDIESD_LOAD must be auto, release or dev, got {mode!r}")
    wanted = stamp.required(SOURCES, target)
    if mode == "dev":
        # One build tree serves every edit, so that only what changed is compiled.
        work = _cache_folder("tree", [str(SOURCES), repr(target)])
        return _build_once(work / "installed", work, target, wanted, "MINDIESD_LOAD=dev and the sources are new")
    reason = stamp.mismatch(PREBUILT, wanted)
    if reason is None:
        return PREBUILT
    if mode == "release":
        raise ImportError(
            f"mindiesd's libraries do not fit: {reason}. "
            "Reinstall mindiesd, or unset MINDIESD_LOAD=release to let it rebuild itself."
        )
    return _build_once(_cache_folder("build", wanted), None, target, wanted, reason)
