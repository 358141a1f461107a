"""The records of clustered attention's steps. The references go one head, cut or group at a time."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from .record import Arguments, Draw
from .step import Step


def _samples(x: Tensor, members: Tensor) -> Tensor:
    size = min(len(members), 1021)
    samples = x.flatten(0, 1)[:, [members[int((i + 0.5) * len(members) / size)].item() for i in range(size)]]
    lengths = samples.norm(dim=2, keepdim=True)
    longest = 4 * lengths.minimum(4 * lengths.mean(1, keepdim=True)).mean(1, keepdim=True)
    return torch.where(lengths > longest, samples * longest / lengths, samples)


def score_metric(x: Tensor, members: Tensor, mean_weight: float) -> Tensor:
    metrics = [own.T.cov(correction=0) + mean_weight * own.mean(0).outer(own.mean(0)) for own in _samples(x, members)]
    return torch.stack(metrics).unflatten(0, x.shape[:2])


def cosines(x: Tensor, query: Tensor, members: Tensor, metric: Tensor) -> Tensor:
    """Softened, for all pairs of tokens. The features give these if the tokens span few enough directions."""
    k, q = (own - _samples(own, members).mean(1).view(*x.shape[:2], 1, -1) for own in (x, query))
    of_keys, of_queries = (score_metric(own, members, 0) for own in (x, query))
    products = k @ metric @ k.mT / (metric * of_keys).sum((2, 3), keepdim=True)
    products += 0.4 * q @ of_keys @ q.mT / (of_keys * of_queries).sum((2, 3), keepdim=True)
    lengths = (products.diagonal(dim1=2, dim2=3) + 1.4).sqrt()
    return products / lengths[..., None] / lengths[..., None, :]


def _cut(x: Tensor, tokens: list[int], left: int) -> list[int]:
    size = min(len(tokens), 256)
    sample = x[[tokens[(2 * i + 1) * len(tokens) // (2 * size)] for i in range(size)]]
    sample = sample - sample.mean(0)
    direction = sample[sample.norm(dim=1).argmax()]
    for _ in range(4):
        direction = sample[sample @ direction > 0].sum(0)
    places = dict(zip(tokens, (x[tokens] @ direction).tolist(), strict=True))
    low = set(sorted(tokens, key=places.__getitem__)[:left])
    return sorted(tokens, key=lambda token: token not in low)


def _halved(x: Tensor, tokens: list[int], unit: int, units: int) -> list[int]:
    tokens, parts = list(tokens), 2
    while parts < 2 * units:
        for part in range(0, parts, 2):
            start, middle, stop = (min(len(tokens), (part + i) * units // parts * unit) for i in range(3))
            if start < middle < stop:
                tokens[start:stop] = _cut(x, tokens[start:stop], middle - start)
        parts *= 2
    return tokens


def cluster_tokens(features: Tensor, members: Tensor, block: int, group: int) -> Tensor:
    orders, count = [], len(members)
    for own in features.flatten(0, 1):
        coarse = _halved(own, members.tolist(), block, math.ceil(count / block))
        blocks = (coarse[start : start + block] for start in range(0, count, block))
        orders.append([t for b in blocks for t in _halved(own, b, group, math.ceil(min(block, count) / group))])
    return torch.tensor(orders).unflatten(0, features.shape[:2])


def groups_of(tokens: int, block: int, group: int) -> list[Tensor]:
    return [part for whole in torch.arange(tokens).split(block) for part in whole.split(group)]


def summarise_groups(
    key: Tensor, value: Tensor, metric: Tensor, lengths: Tensor, free_keys: int, block: int, group: int, scale: float
) -> tuple[Tensor, ...]:
    (batch, heads, tokens, _), results = key.shape, []
    for sample, head in itertools.product(range(batch), range(heads)):
        rows, slope = [], key.new_zeros(())
        for members in groups_of(tokens, block, group):
            k, v = key[sample, head, members], value[sample, head, members]
            variance = ((k - k.mean(0)) @ metric[sample, head] * (k - k.mean(0))).sum(1).mean() * scale**2
            root, free = (1 + variance / 4).sqrt(), members < free_keys
            harm = variance**1.25 * ((v - v.mean(0))[free].square().sum() / len(members)).sqrt()
            rows.append((k.mean(0), v.mean(0), math.log(len(members)) + 3 * (root - 1), harm.detach()))
            slope = slope + (k - k.mean(0))[free].T @ (v - v.mean(0))[free] * scale / (root * free_keys)
        limit = (8 * metric[sample, head].trace().sqrt() / lengths[sample, head].max()).clamp(max=1).detach()
        results.append((*map(torch.stack, zip(*rows, strict=True)), slope * limit))
    return tuple(torch.stack(each).unflatten(0, (batch, heads)) for each in zip(*results, strict=True))


def _summaries_backward(key: Tensor, value: Tensor, metric: Tensor, **a: Any) -> tuple[Tensor, ...]:
    leaves = [x.clone().requires_grad_() for x in (key, value, metric)]
    upstream = [a.pop(f"grad_{name}") for name in ("key_means", "value_means", "bias", "slope")]
    results = summarise_groups(leaves[0], leaves[1], leaves[2], **a)
    return torch.autograd.grad((*results[:3], results[4]), leaves, upstream)


def _block_harm(query_means: Tensor, key_means: Tensor, bias: Tensor, harm: Tensor, **a: Any) -> Tensor:
    key_means, bias, harm = (x.repeat_interleave(2, 1) for x in (key_means, bias, harm))
    found = (query_means @ key_means.mT * a["scale"] + bias[:, :, None]).softmax(3) * harm[:, :, None]
    for axis, per_block in zip((2, 3), a["groups_per_block"], strict=True):
        found = torch.stack([part.amax(axis) for part in found.split(per_block, axis)], axis)
    found = found[:, :, : a["rows"], : a["columns"]].log()
    return found.masked_fill(found == found.amax(3, keepdim=True), 10)


def _harmful_blocks(harm: Tensor, keep: int, rows: int, columns: int) -> Tensor:
    kept = (harm.flatten(1).argsort(descending=True, stable=True).argsort() < keep).view(harm.shape)
    return torch.nn.functional.pad(kept, (0, columns - harm.shape[3], 0, rows - harm.shape[2]), value=True)


def _metric_sample(draw: Draw, size: int = 8) -> Arguments:
    """Some tokens are outliers. A call that keeps its order lists no members."""
    x = (draw(2, 32 // min(size, 32), 1100, size) + 1) * (1 + 99 * (torch.arange(1100) % 500 == 20))[:, None]
    return {"x": x, "members": torch.arange(9, 1100) if size == 8 else None, "count": 1091, "mean_weight": 0.4}


def _feature_sample(draw: Draw, size: int = 6) -> Arguments:
    """Each side spans six directions. Channels repeat them, because rounding would add more to any other mixture."""
    root, (x, query) = draw(2, 2, size, 20, dtype=torch.float32), draw(2, 2, 90, 2, 6).transpose(2, 3)
    x, query = (own[..., torch.arange(size) % 6] for own in (x + 1, query * 5))
    return {"x": x, "query": query, "members": torch.arange(7, 90), "metric": root @ root.mT}


def _cluster_sample(draw: Draw) -> Arguments:
    return {
        "features": draw(1, 310, 2, 32).transpose(1, 2) / 8,
        "members": torch.arange(7, 310),
        "block": 40,
        "group": 16,
    }


def _summary_sample(draw: Draw, size: int = 20, group: int = 16) -> Arguments:
    root = draw(2, 2, size, size, dtype=torch.float32)
    operands = {"key": draw(2, 2, 110, size), "value": draw(2, 2, 110, size), "metric": root @ root.mT / size}
    operands["lengths"] = (draw(2, 2, 50).abs() * torch.tensor([[1], [90]], dtype=draw.dtype))[..., :40]
    return operands | {"free_keys": 100, "block": 40, "group": group, "scale": -0.3}


def _summary_gradients(draw: Draw, size: int = 20, group: int = 16) -> Arguments:
    groups = (2, 2, len(groups_of(110, 40, group)))
    grads = {"grad_key_means": draw(*groups, size), "grad_value_means": draw(*groups, size)}
    grads |= {"grad_bias": draw(*groups).float(), "grad_slope": 30 * draw(2, 2, size, size).float()}
    return _summary_sample(draw, size, group) | grads


def _harm_sample(draw: Draw, size: int = 20) -> Arguments:
    bias, harm = draw(2, 2, 2, 17, dtype=torch.float32)
    groups = {"key_means": draw(2, 2, 17, size), "bias": bias, "harm": harm.square()}
    sizes = {"rows": 4, "columns": 5, "groups_per_block": [2, 3], "scale": 0.7}
    return {"query_means": draw(2, 4, 7, size, dtype=torch.float32)} | groups | sizes


CLUSTERING = (
    Step(
        "score_metric",
        _metric_sample,
        lambda x, members, count, **a: score_metric(x, torch.arange(count) if members is None else members, **a),
        is_differentiable=True,
        at_a_models_size=lambda d: _metric_sample(d, 128),
    ),
    Step(
        "token_features",
        _feature_sample,
        cosines,
        read=lambda found, _: found.float() @ found.float().mT,
        coarsest=torch.bfloat16,  # the Newton-Schulz steps stop at about its precision
        at_a_models_size=lambda d: _feature_sample(d, 128),
    ),
    Step("cluster_tokens", _cluster_sample, cluster_tokens),
    Step(
        "summarise_groups",
        _summary_sample,
        summarise_groups,
        is_differentiable=True,
        at_a_models_size=lambda d: _summary_sample(d, 128, 32),
    ),
    Step(
        "summaries_backward",
        _summary_gradients,
        _summaries_backward,
        at_a_models_size=lambda d: _summary_gradients(d, 128, 32),
    ),
    Step(
        "block_harm",
        _harm_sample,
        _block_harm,
        read=lambda found, _: found.clamp(max=10),
        at_a_models_size=lambda d: _harm_sample(d, 128),
    ),
    Step(
        "harmful_blocks",
        lambda d: {"harm": d(2, 3, 4, 5, dtype=torch.float32).round(), "keep": 23, "rows": 5, "columns": 7},
        _harmful_blocks,
    ),
)
