"""Finds and reads a checkpoint's files."""

import glob
import json
import os
import re
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..utils import ConfigError, ParametersInvalid

_MOST_JSON_BYTES = 2**28
_RANK = re.compile(r"_\d+$")
_DESCRIPTION, _WEIGHTS = "quant_model_description", "quant_model_weight"


def _read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ParametersInvalid(f"there is no file {path}")
    if path.stat().st_size > _MOST_JSON_BYTES or path.suffix == ".safetensors":
        raise ParametersInvalid(f"{path} must be a JSON file of at most {_MOST_JSON_BYTES >> 20} MiB")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ParametersInvalid(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ParametersInvalid(f"{path} must hold a JSON object, got a {type(content).__name__}")
    return content


def _only_description(folder: Path) -> Path:
    found = sorted(folder.glob(f"{_DESCRIPTION}*.json"))
    if len({_RANK.sub("", path.stem) for path in found}) == 1 and len({_is_per_rank(path) for path in found}) == 1:
        return found[0]
    if choices := found or sorted(folder.glob(f"*/{_DESCRIPTION}*.json")):
        names = ", ".join(str(path.relative_to(folder)) for path in choices)
        raise ParametersInvalid(f"quant_des_path must name one of the descriptions in {folder}: {names}")
    raise ParametersInvalid(f"{folder} has no {_DESCRIPTION}*.json")


def _is_per_rank(path: Path) -> bool:
    return bool(_RANK.search(path.stem))


def _rank_suffix(path: Path) -> str:
    if not _is_per_rank(path):
        return ""
    if dist.is_available() and dist.is_initialized():
        return f"_{dist.get_rank()}"
    if path.stem.endswith("_0") and not path.with_stem(path.stem[:-1] + "1").exists():  # exported by one process
        return "_0"
    raise ConfigError(f"{path.name} ends in a rank, so torch.distributed must be initialised first")


def _weight_files(folder: Path, stems: list[str]) -> list[Path]:
    """Under the first of the names that exists: one file, an index of shards, or the shards alone."""
    for stem in stems:
        if (whole := folder / f"{stem}.safetensors").exists():
            return [whole]
        if (index := folder / f"{stem}.safetensors.index.json").exists():
            names = _read_json(index).get("weight_map")
            if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
                raise ParametersInvalid(f"{index} must have a weight_map from tensors to files")
            return [folder / name for name in sorted(set(names.values()))]
        if shards := sorted(folder.glob(f"{glob.escape(stem)}-*-of-*.safetensors")):
            return shards
    raise ParametersInvalid(f"{folder} has no weights: expected {stems[0]}.safetensors, or shards of that name")


def _open(path: Path) -> Any:
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        raise ParametersInvalid(f"there is no file {path}")
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise ParametersInvalid(f"{path} is not a safetensors file, or was not downloaded whole: {error}") from None


class Checkpoint:
    """Links are not resolved, because in a download cache each file's target has another name."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        try:
            path = Path(os.path.expanduser(location))
            path = _only_description(path) if path.is_dir() else path
            rank, stem = _rank_suffix(path), _RANK.sub("", path.stem)
            self.path = path.with_stem(stem + rank)
            self.description = _read_json(self.path)
            files = _weight_files(path.parent, [name + rank for name in self._weight_stems(stem)])
            self._files: dict[str, Any] = {}
            for file in map(_open, files):
                names = file.keys()
                if twice := self._files.keys() & names:
                    raise ParametersInvalid(f"{min(twice)} is in more than one of the weight files in {path.parent}")
                self._files |= dict.fromkeys(names, file)
        except OSError as error:
            raise ParametersInvalid(f"cannot read the checkpoint {location}: {error}") from None

    def _weight_stems(self, stem: str) -> list[str]:
        """The exporter's names, and then those of repacked models."""
        kind = self.description.get("model_quant_type")
        by_name = [stem.replace(_DESCRIPTION, _WEIGHTS)] if _DESCRIPTION + "_" in stem else []
        by_kind = [f"{_WEIGHTS}_{kind.lower()}"] if isinstance(kind, str) and kind.isidentifier() else []
        return [*by_name, *by_kind, _WEIGHTS, f"{_WEIGHTS}s", "diffusion_pytorch_model", "model"]

    def holds(self, name: str) -> bool:
        return name in self._files

    def mentions(self, name: str) -> bool:
        return self.holds(name) or name in self.description

    def tensor(self, name: str) -> Tensor:
        from safetensors import SafetensorError

        if not self.holds(name):
            raise ParametersInvalid(f"the weights of {self.path} lack the tensor {name}")
        try:
            return self._files[name].get_tensor(name).clone()  # or it would change with the file
        except SafetensorError as error:
            raise ParametersInvalid(f"cannot read {name} from the weights of {self.path}: {error}") from None
