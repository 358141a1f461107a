"""Finds and reads a checkpoint's files."""

import glob
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .._files import read_json
from ..utils import ConfigError, ParametersInvalid

_MOST_JSON_BYTES = 2**24  # a model of 2,000 tensors takes a hundredth of that
_RANK = re.compile(r"_\d+$")
_DESCRIPTION, _WEIGHTS = "quant_model_description", "quant_model_weight"


@dataclass
class _Index:
    weight_map: dict[str, str]


def _read_json(path: Path, schema: Any, what: str) -> Any:
    if not path.is_file():
        raise ParametersInvalid(f"there is no file {path}")
    if path.suffix == ".safetensors":
        raise ParametersInvalid(f"{path} must be a JSON file")
    return read_json(path, schema, what, _MOST_JSON_BYTES)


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
            names = _read_json(index, _Index, "the index").weight_map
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
            if not path.suffix and not path.exists():
                raise ParametersInvalid(f"there is no file or folder {path}")
            path = _only_description(path) if path.is_dir() else path
            rank, stem = _rank_suffix(path), _RANK.sub("", path.stem)
            self.path = path.with_stem(stem + rank)
            self.description = _read_json(self.path, dict[str, Any], "the description")
            files = _weight_files(path.parent, [name + rank for name in self._weight_stems(stem)])
            self._files: dict[str, Path] = {}
            for file in files:
                names = _open(file).keys()
                if twice := self._files.keys() & names:
                    raise ParametersInvalid(f"{min(twice)} is in more than one of the weight files in {path.parent}")
                self._files |= dict.fromkeys(names, file)
            self.unread = set(self._files)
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
        self.unread.discard(name)
        try:
            # An open file would keep all that was read in memory, and without a copy the tensor would change with it.
            return _open(self._files[name]).get_tensor(name).clone()
        except SafetensorError as error:
            raise ParametersInvalid(f"cannot read {name} from the weights of {self.path}: {error}") from None
