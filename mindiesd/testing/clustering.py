"""The records of clustered attention's steps. The references go one head, cut or group at a time."""

import itertools
import math

import torch
from torch import Tensor

from .record import Arguments, Draw
from .step import Step


def score_metric(judges: Tensor, members: Tensor, mean_weight: float) -> Tensor:
    size = min(len(members), 1021)
    samples = judges.flatten(0, 1)[:, [members[int((i + 0.5) * len(members) / size)].item() for i in range(size)]]
    lengths = samples.norm(dim=2, keepdim=True)
    longest = 4 * lengths.minimum(4 * lengths.mean(1, keepdim=True)).mean(1, keepdim=True)
    samples = torch.where(lengths > longest, samples * longest / lengths, samples)
    metrics = [x.T.cov(correction=0) + mean_weight * x.mean(0).outer(x.mean(0)) for x in samples]
    return torch.stack(metrics).unflatten(0, judges.shape[:2])


def _cut(x: Tensor, metric: Tensor, tokens: list[int], left: int) -> list[int]:
    size = min(len(tokens), 256)
    sample = x[[tokens[(2 * i + 1) * len(tokens) // (2 * size)] for i in range(size)]]
    sample = sample - sample.mean(0)
    direction = sample[sample.norm(dim=1).argmax()]
    for _ in range(6):
        direction = metric @ sample[sample @ direction > 0].sum(0)
    places = dict(zip(tokens, (x[tokens] @ direction).tolist(), strict=True))
    low = set(sorted(tokens, key=places.__getitem__)[:left])
    return sorted(tokens, key=lambda token: token not in low)


def _halved(x: Tensor, metric: Tensor, tokens: list[int], unit: int, units: int) -> list[int]:
    tokens, parts = list(tokens), 2
    while parts < 2 * units:
        for part in range(0, parts, 2):
            start, middle, stop = (min(len(tokens), (part + i) * units // parts * unit) for i in range(3))
            if start < middle < stop:
                tokens[start:stop] = _cut(x, metric, tokens[start:stop], middle - start)
        parts *= 2
    return tokens


def cluster_tokens(x: Tensor, members: Tensor, metric: Tensor, block: int, group: int) -> Tensor:
    orders, count = [], len(members)
    for own, own_metric in zip(x.flatten(0, 1), metric.flatten(0, 1), strict=True):
        coarse = _halved(own, own_metric, members.tolist(), block, math.ceil(count / block))
        blocks = (coarse[start : start + block] for start in range(0, count, block))
        orders.append(
            [t for b in blocks for t in _halved(own, own_metric, b, group, math.ceil(min(block, count) / group))]
        )
    return torch.tensor(orders).unflatten(0, x.shape[:2])


def groups_of(tokens: int, block: int, group: int) -> list[Tensor]:
    return [part for whole in torch.arange(tokens).split(block) for part in whole.split(group)]


def summarise_groups(
    key: Tensor, value: Tensor, metric: Tensor, free_keys: int, block: int, group: int, scale: float
) -> tuple[Tensor, ...]:
    (batch, heads, tokens, _), results = key.shape, []
    for sample, head in itertools.product(range(batch), range(heads)):
        rows, slope = [], key.new_zeros(())
        for members in groups_of(tokens, block, group):
            k, v = key[sample, head, members], value[sample, head, members]
            variance = ((k - k.mean(0)) @ metric[sample, head] * (k - k.mean(0))).sum(1).mean() * scale**2
            root, free = (1 + variance / 4).sqrt(), members < free_keys
            rows.append((k.mean(0), v.mean(0), math.log(len(members)) + 3 * (root - 1), variance))
            slope = slope + (k - k.mean(0))[free].T @ (v - v.mean(0))[free] * scale / (root * free_keys)
        results.append((*map(torch.stack, zip(*rows, strict=True)), slope))
    return tuple(torch.stack(each).unflatten(0, (batch, heads)) for each in zip(*results, strict=True))


def harmful_blocks(
    query: Tensor,
    key_means: Tensor,
    bias: Tensor,
    variance: Tensor,
    free_rows: int,
    free_columns: int,
    block: int,
    group: int,
    scale: float,
    keep: int,
) -> Tensor:
    per_block = math.ceil(block / group)
    means = torch.stack([query[:, :, members].mean(2) for members in groups_of(query.shape[2], block, group)], 2)
    harm = (means @ key_means.mT * scale + bias[:, :, None]).softmax(3) * variance[:, :, None]
    for axis in (2, 3):
        harm = torch.stack([part.amax(axis) for part in harm.split(per_block, axis)], axis)
    mask, free = torch.ones(harm.shape, dtype=torch.bool), harm[:, :, :free_rows, :free_columns]
    free = free.masked_fill(free == free.amax(3, keepdim=True), torch.inf)
    mask[:, :, :free_rows, :free_columns] = (free.flatten(2).argsort(descending=True).argsort() < keep).view(free.shape)
    return mask


_SIZES = {"block": 40, "group": 16}


def _cluster_sample(draw: Draw) -> Arguments:
    root = draw(1, 2, 20, 20, dtype=torch.float32)
    return {
        "x": draw(1, 310, 2, 20).transpose(1, 2),
        "members": torch.arange(7, 310),
        "metric": root @ root.mT,
    } | _SIZES


def _summary_sample(draw: Draw) -> Arguments:
    root = draw(2, 2, 20, 20, dtype=torch.float32)
    operands = {"key": draw(2, 2, 110, 20), "value": draw(2, 2, 110, 20), "metric": root @ root.mT / 20}
    return operands | {"free_keys": 100, "scale": -0.3} | _SIZES


def _harm_sample(draw: Draw) -> Arguments:
    bias, variance = draw(2, 2, 2, 17, dtype=torch.float32)
    groups = {"key_means": draw(2, 2, 17, 20), "bias": bias, "variance": variance.square()}
    return (
        {"query": draw(2, 2, 170, 20)} | groups | {"free_rows": 4, "free_columns": 5, "scale": 0.7, "keep": 7} | _SIZES
    )


CLUSTERING = (
    Step(
        "score_metric",
        lambda d: {
            "judges": (d(2, 4, 1100, 8) + 1) * (1 + 99 * (torch.arange(1100) % 500 == 20))[:, None],
            "members": torch.arange(9, 1100),
            "mean_weight": 0.4,
        },
        score_metric,
        is_differentiable=True,
    ),
    Step("cluster_tokens", _cluster_sample, cluster_tokens),
    Step("summarise_groups", _summary_sample, summarise_groups, is_differentiable=True),
    Step("harmful_blocks", _harm_sample, harmful_blocks),
)
