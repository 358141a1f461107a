"""The records of the internal operators, which are the steps of attention. Each has a sample and a reference."""

from typing import Any

import torch
from torch import Tensor

from .._attention.tables import Blocking, BlockTables
from .clustering import CLUSTERING
from .quantized_linear import QUANTIZED_LINEAR
from .record import Arguments, Draw
from .rounding import ROUNDING
from .step import Step

_TOKENS, _BLOCK, _GROUP, _SCALE = 300, 128, 32, 0.2


def _operands(draw: Draw) -> Arguments:
    return {"query": draw(2, 4, _TOKENS, 16), "key": draw(2, 2, _TOKENS, 16), "value": draw(2, 2, _TOKENS, 16)}


def _mask(draw: Draw) -> Tensor:
    return (draw(2, 4, 3, 3) > 0.5) | torch.eye(3, dtype=torch.bool)


def _means(draw: Draw, size: int = 16) -> Arguments:
    keys, values = draw(2, 2, 2, 10, size)
    return {
        "key_means": keys,
        "value_means": values,
        "bias": draw(2, 2, 10, dtype=torch.float32),
        "slope": draw(2, 2, size, size) / 8,
    }


def _softmax(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | float = 0) -> tuple[Tensor, Tensor]:
    scores = query @ key.repeat_interleave(2, 1).mT * _SCALE + bias
    return scores.softmax(3) @ value.repeat_interleave(2, 1), scores.logsumexp(3)


def _as_bias(mask: Tensor, per_block: int, columns: int) -> Tensor:
    return mask.repeat_interleave(_BLOCK, 2).repeat_interleave(per_block, 3)[..., :_TOKENS, :columns].double().log()


def _over_means(mask: Tensor, bias: Tensor) -> Tensor:
    return _as_bias(~mask, _BLOCK // _GROUP, 10) + bias.repeat_interleave(2, 1)[:, :, None]


def _attend(query: Tensor, key: Tensor, value: Tensor, blocks: Tensor, **a: Any) -> tuple[Tensor, Tensor]:
    bias = _as_bias(blocks, _BLOCK, _TOKENS)
    if a.get("key_means") is None:
        return _softmax(query, key, value, bias)
    exact, exact_lse = _softmax(query, key, value, bias)
    return _merge_means(exact, exact_lse, query, blocks, **a)


def _attend_sample(draw: Draw) -> Arguments:
    settings = {"block": _BLOCK, "group": _GROUP, "scale": _SCALE}
    return _operands(draw) | {"blocks": _mask(draw), "counts": None} | _means(draw) | settings


def in_float64(arguments: Arguments) -> Arguments:
    return {n: v.double() if isinstance(v, Tensor) and v.is_floating_point() else v for n, v in arguments.items()}


def _with_results(arguments: Arguments, draw: Draw) -> Arguments:
    out, lse = _attend(**in_float64(arguments))
    grads = {"grad_out": draw(*out.shape), "grad_lse": draw(*lse.shape, dtype=torch.float32)}
    return grads | {"out": out.to(draw.dtype), "lse": lse.float()} | arguments


def _backward_sample(draw: Draw) -> Arguments:
    settings = {"block_shape": [_BLOCK, _BLOCK], "q_lens": None, "kv_lens": None, "scale": _SCALE}
    return _with_results(_operands(draw) | {"blocks": _mask(draw), "counts": None} | settings, draw) | {
        "asked_for_lse": True
    }


def _attend_backward(grad_out: Tensor, grad_lse: Tensor, query: Tensor, key: Tensor, value: Tensor, **a: Any) -> Any:
    leaves = [x.clone().requires_grad_() for x in (query, key, value)]
    return torch.autograd.grad(_attend(leaves[0], leaves[1], leaves[2], a["blocks"]), leaves, (grad_out, grad_lse))


def _means_backward_sample(draw: Draw) -> Arguments:
    return {name: value for name, value in _with_results(_attend_sample(draw), draw).items() if name != "value"}


def _means_backward(grad_out: Tensor, grad_lse: Tensor, out: Tensor, lse: Tensor, blocks: Tensor, **a: Any) -> Any:
    """Moves the means' part of the softmax, and holds the rest still."""
    leaves = [a[name].clone().requires_grad_() for name in ("query", "key_means", "value_means", "bias", "slope")]
    q, keys, values, bias, slope = leaves
    weights = (q @ keys.repeat_interleave(2, 1).mT * _SCALE + _over_means(blocks, bias) - lse[..., None]).exp()
    share = weights.sum(3, keepdim=True)
    mixed, total = (
        weights @ values.repeat_interleave(2, 1) + share * (q @ slope.repeat_interleave(2, 1)),
        1 + share - share.detach(),
    )
    results = (out + mixed - mixed.detach()) / total, total.log()[..., 0]
    return torch.autograd.grad(results, leaves, (grad_out, grad_lse))


def _merge_sample(draw: Draw, size: int = 16) -> Arguments:
    results = {"out": draw(2, 4, _TOKENS, size), "lse": draw(2, 4, _TOKENS, dtype=torch.float32)}
    settings = {"block": _BLOCK, "group": _GROUP, "scale": _SCALE}
    return results | {"query": draw(2, 4, _TOKENS, size), "mask": _mask(draw)} | _means(draw, size) | settings


def _undoing_sample(draw: Draw, size: int, source: Tensor, tokens_first: bool) -> Arguments:
    arguments = _merge_sample(draw, size)
    return arguments | {"slope": arguments["slope"].float(), "source": source, "tokens_first": tokens_first}


def _merge_means(out: Tensor, lse: Tensor, query: Tensor, mask: Tensor, **a: Any) -> tuple[Tensor, Tensor]:
    scores = query @ a["key_means"].repeat_interleave(2, 1).mT * _SCALE + _over_means(mask, a["bias"])
    scores = torch.cat([lse[..., None], scores], 3)
    own, weights = scores.softmax(3).tensor_split([1], 3)
    values, slope = (a[name].repeat_interleave(2, 1) for name in ("value_means", "slope"))
    return own * out + weights @ values + (1 - own) * (query @ slope), scores.logsumexp(3)


def _pooled(x: Tensor, size: int) -> Tensor:
    return torch.stack([part.mean(2) for part in x.split(size, 2)], 2)


def _pool_groups(key: Tensor, value: Tensor, block: int, group: int) -> tuple[Tensor, ...]:
    distances = key - _pooled(key, group).repeat_interleave(group, 2)[:, :, : key.shape[2]]
    return _pooled(key, group), _pooled(value, group), _pooled(distances.square().sum(3), block).detach()


def _source(draw: Draw, *shape: int) -> Tensor:
    return draw(*shape, dtype=torch.float32).argsort().int()


def _ordered(x: Tensor, source: Tensor) -> Tensor:
    return x.gather(2, source.long()[..., None].expand(x.shape))


def _unordered_sample(draw: Draw, size: int = 16) -> Arguments:
    query, (key, value) = draw(2, 70, 4, size).transpose(1, 2), draw(2, 2, 2, 150, size)
    settings = {"q_block": _GROUP, "k_block": None, "rounds": False}
    sources = {"q_source": _source(draw, 2, 4, 70), "k_source": _source(draw, 150)}
    return {"query": query, "key": key, "value": value} | sources | settings


def _reorder_operands(query: Tensor, key: Tensor, value: Tensor, **a: Any) -> tuple[Tensor, ...]:
    q, k, v = map(_ordered, (query, key, value), (a["q_source"], a["k_source"], a["k_source"]))
    return q, k, v, _pooled(q, a["q_block"]), _pooled(k, a["k_block"]) if a["k_block"] else q.norm(dim=3)


def _window_order(**_: Any) -> tuple[Tensor, Tensor]:
    """Two frames of 8 by 16, after three tokens of text."""
    video = [3 + 128 * f + 16 * y + 8 * w + x for f in range(2) for w in range(2) for y in range(8) for x in range(8)]
    return torch.tensor([*video, 0, 1, 2]), torch.tensor([True, False, True])


def _best_blocks_sample(draw: Draw) -> Arguments:
    means = {"q_means": draw(2, 4, 5, 16, dtype=torch.float32), "k_means": draw(2, 2, 9, 16, dtype=torch.float32)}
    return means | {"q_protected": torch.arange(5) == 1, "k_protected": torch.arange(9) == 8, "scale": -0.5, "keep": 3}


def _best_blocks(
    q_means: Tensor, k_means: Tensor, q_protected: Tensor, k_protected: Tensor, scale: float, keep: int
) -> Tensor:
    ranks = (q_means @ k_means.repeat_interleave(2, 1).mT * scale).argsort(descending=True).argsort()
    return (ranks < keep) | k_protected | q_protected[:, None]


def _as_mask(tables: list[Tensor], arguments: Arguments) -> Tensor:
    return BlockTables(*tables).mask(Blocking(arguments["q_means"], arguments["k_means"], (1, 1)))


def _blocking(draw: Draw) -> Arguments:
    x = draw(1, 1, 5, 4)
    return {"query": x, "key": x[:, :, :3], "block_shape": [2, 1], "q_lens": None, "kv_lens": None}


def _attend_segments(query: Tensor, key: Tensor, value: Tensor, **_: Any) -> Tensor:
    seen = torch.block_diag(torch.ones(100, 120).tril(20), torch.ones(200, 180).tril(-20))
    return _softmax(query, key, value, seen.log().clamp(min=-1e30))[0] * seen.amax(1, keepdim=True)


def _packed_sample(draw: Draw) -> Arguments:
    offsets = {"q_offsets": torch.tensor([0, 100, 300]), "kv_offsets": torch.tensor([0, 120, 300])}
    return {n: x[0].transpose(0, 1) for n, x in _operands(draw).items()} | offsets | {"causal": True, "scale": _SCALE}


def _attend_packed(query: Tensor, key: Tensor, value: Tensor, **_: Any) -> Tensor:
    return _attend_segments(*(x.transpose(0, 1)[None] for x in (query, key, value)))[0].transpose(0, 1)


def _packed_gradients(grad_out: Tensor, query: Tensor, key: Tensor, value: Tensor, **_: Any) -> Any:
    leaves = [x.clone().requires_grad_() for x in (query, key, value)]
    return torch.autograd.grad(_attend_packed(*leaves), leaves, grad_out)


def _spoiled_sample(draw: Draw) -> Arguments:
    """Only the last query sees the infinite key, and it does not see the first."""
    query, key, value = draw(3, 1, 1, 3, 4)
    key[0, 0, 2, 1] = torch.inf
    return {"query": query, "key": key, "value": value, "mask": None, "spans": torch.tensor([[0, 0, 1], [1, 2, 3]])}


def _rows(*marked: int) -> Tensor:
    return torch.tensor([[marked]], dtype=torch.bool)


_SEGMENTS = {"q_lens": [100, 200], "kv_lens": [120, 180]}
_MASK = torch.tensor([[True, False, True], [False, False, False], [False, True, False]])[None, None]
_LISTS = {
    "blocks": torch.tensor([[[0, 2, -1]], [[-1, -1, -1]], [[1, -1, -1]]]),
    "counts": torch.tensor([[2], [0], [1]]),
}
_WINDOWS = {"tokens": 259, "starts": [3], "frames": [2], "heights": [8], "widths": [16], "block": _BLOCK}

STEPS = (
    Step("attend", lambda d: _attend_sample(d) | {"wants_lse": True}, _attend, is_differentiable=True),
    Step("attend_backward", _backward_sample, _attend_backward),
    Step("block_mask", lambda d: _LISTS | _blocking(d), lambda **_: _MASK),
    Step("block_lists", lambda d: {"mask": _MASK} | _blocking(d), lambda **_: tuple(_LISTS.values())),
    Step(
        "list_blocks",
        lambda d: {"mask": _MASK, "indices": _MASK.int(), "counts": _MASK[..., 0].int()},
        lambda **_: tuple(table.transpose(0, 1)[None] for table in _LISTS.values()),
        writes=("indices", "counts"),
    ),
    Step(
        "pool_groups",
        lambda d: {"key": d(2, 2, _TOKENS, 16), "value": d(2, 2, _TOKENS, 16), "block": _BLOCK, "group": _GROUP},
        _pool_groups,
        is_differentiable=True,
    ),
    Step("merge_means", _merge_sample, _merge_means, writes=("out", "lse")),
    Step("means_backward", _means_backward_sample, _means_backward),
    Step(
        "window_order", lambda d: _WINDOWS | {"protect_first_frame": True, "device": torch.device("cpu")}, _window_order
    ),
    Step(
        "reorder",
        lambda d: {"x": d(2, 2, _TOKENS, 16), "source": _source(d, 2, 2, _TOKENS), "undo": True, "tokens_first": True},
        lambda x, source, **_: _ordered(x, source.argsort()),
        is_differentiable=True,
    ),
    Step(
        "reorder_operands",
        _unordered_sample,
        _reorder_operands,
        is_differentiable=True,
        at_a_models_size=lambda d: _unordered_sample(d, 128),
    ),
    Step(
        "merge_and_undo",
        lambda d: _undoing_sample(d, 16, _source(d, 2, 4, _TOKENS), tokens_first=True),
        lambda source, **a: _ordered(_merge_means(**a)[0], source.argsort()),
        at_a_models_size=lambda d: _undoing_sample(d, 128, _source(d, _TOKENS), tokens_first=False),
    ),
    Step("best_blocks", _best_blocks_sample, _best_blocks, read=_as_mask),
    *CLUSTERING,
    *ROUNDING,
    *QUANTIZED_LINEAR,
    Step(
        "attend_densely",
        lambda d: _operands(d) | {"mask": None, "causal_offset": 5, "scale": _SCALE},
        lambda query, key, value, **_: _softmax(query, key, value, torch.ones(_TOKENS, _TOKENS).tril(5).log())[0],
        is_differentiable=True,
    ),
    Step(
        "attend_densely_with_lse",
        lambda d: _operands(d) | {"scale": _SCALE},
        lambda query, key, value, **_: _softmax(query, key, value),
        is_differentiable=True,
    ),
    Step(
        "attend_segments",
        lambda d: {n: x[:1] for n, x in _operands(d).items()} | _SEGMENTS | {"causal": True, "scale": _SCALE},
        _attend_segments,
        is_differentiable=True,
    ),
    Step("attend_packed", _packed_sample, _attend_packed, is_differentiable=True),
    Step("attend_packed_backward", lambda d: {"grad_out": d(_TOKENS, 4, 16)} | _packed_sample(d), _packed_gradients),
    Step("spoiled_results", _spoiled_sample, lambda **_: _rows(0, 0, 1), read=lambda found, _: found.any(3)),
    Step(
        "spoiled_gradients",
        lambda d: {"grad_out": d(1, 1, 3, 4)} | _spoiled_sample(d),
        lambda **_: (_rows(0, 0, 1), _rows(0, 1, 1), _rows(0, 1, 1)),
        read=lambda found, _: [x.any(3) for x in found],
    ),
)

# C++ and Python call each other and a device's kernels through these. The other operators' records reach them.
LAUNCHES = (
    "attend_codes",
    "attend_run",
    "attend_run_hopper",
    "attend_backward_cann",
    "run_rows",
    "run_signal_handlers",
    "rainfusionattention_with_lse",
)
