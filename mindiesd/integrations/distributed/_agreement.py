"""Lets the ranks learn each other's token counts and mistakes, so that they all go on or all raise."""

import hashlib
import json
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from ...utils import ParametersInvalid

_ERROR = "(error)"  # no keyword has this name
_PRIME = 8388593  # the squares of the numbers up to half of it leave different remainders


def device_types(group: dist.ProcessGroup) -> list[str]:
    """The configuration reads like `cpu:gloo,cuda:nccl`."""
    return [pair.split(":")[0] for pair in dist.get_backend_config(group).split(",")]


def message_device(group: dist.ProcessGroup, q: object) -> torch.device:
    """The host if the group can use it, because no accelerator then has to be waited for."""
    types = device_types(group)
    if "cpu" in types:
        return torch.device("cpu")
    return q.device if isinstance(q, torch.Tensor) and q.device.type in types else torch.device(types[0])


def describe(settings: dict[str, Any]) -> dict[str, str]:
    return {name: json.dumps(value, sort_keys=True, default=repr) for name, value in settings.items()}


def checksum(x: torch.Tensor) -> str:
    """Of the values and their places. The device reduces them, because a mask can be gigabytes long."""
    data = x.detach().contiguous().as_strided([x.numel()], [1]).view(torch.uint8)  # one entry may have any stride
    places = torch.arange(1, min(len(data), _PRIME // 2) + 1, device=x.device)
    weights = places * places % _PRIME
    sums = torch.stack([(piece * weights[: len(piece)]).sum() for piece in data.split(_PRIME // 2)])
    return hashlib.sha256(repr(sums.tolist()).encode()).hexdigest()[:12]


def agree(
    description: dict[str, str], tokens: tuple[int, int], group: dist.ProcessGroup, device: torch.device
) -> tuple[list[int], list[int]]:
    """Returns every rank's query and key counts, if the descriptions are equal. That takes one small collective."""
    text = json.dumps(description, sort_keys=True).encode()
    digest = int.from_bytes(hashlib.sha256(text).digest()[:7], "little")
    rows = _all_gather([digest, len(text), *tokens], group, device)
    if _ERROR in description or any(row[0] != digest for row in rows):
        longest = max(row[1] for row in rows)
        _explain([json.loads(bytes(row)) for row in _all_gather(list(text.ljust(longest)), group, device)])
    return [row[2] for row in rows], [row[3] for row in rows]


def fail_everywhere(error: Exception, group: dist.ProcessGroup, device: torch.device) -> None:
    """Meets the other ranks' call of `agree`, and raises as they do."""
    agree({_ERROR: str(error.args[0]) if isinstance(error, ParametersInvalid) else repr(error)}, (0, 0), group, device)


def _all_gather(numbers: list[int], group: dist.ProcessGroup, device: torch.device) -> list[list[int]]:
    own = torch.tensor(numbers, dtype=torch.int64, device="cpu").to(device, non_blocking=True)
    rows = own.new_empty(dist.get_world_size(group), len(numbers))
    dist.all_gather(list(rows.unbind()), own, group=group)
    return rows.tolist()


def _explain(descriptions: list[dict[str, str]]) -> NoReturn:
    for rank, description in enumerate(descriptions):
        if _ERROR in description:
            raise ParametersInvalid(f"on rank {rank} of the group: {description[_ERROR]}")
    first = descriptions[0]
    rank, other = next((rank, other) for rank, other in enumerate(descriptions) if other != first)
    differences = [
        f"{name} is {first.get(name, 'not given')} on rank 0 and {other.get(name, 'not given')} on rank {rank}"
        for name in sorted(first | other)
        if first.get(name) != other.get(name)
    ]
    raise ParametersInvalid(f"the ranks of the group must pass the same arguments, but {'; '.join(differences)}")
