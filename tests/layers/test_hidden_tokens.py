"""In dense attention, a query and a key that it does not see have no effect on each other, even through a NaN."""

import pytest
import torch

from mindiesd import attention_forward, attention_forward_varlen

from .reference import draw

QUERIES, KEYS = 7, 9
PADDING = (torch.arange(KEYS) % 3 != 2).expand(QUERIES, KEYS)
SCATTERED = (draw(4, QUERIES, KEYS) > 0.3) & (torch.arange(QUERIES) != 4)[:, None]
BLIND_HEAD = SCATTERED[:, :1] & (torch.arange(4) != 1)[:, None, None]
CAUSAL = torch.ones(QUERIES, KEYS, dtype=torch.bool).tril()


def masked(mask, **options):
    return lambda q, k, v: attention_forward(q[None], k[None], v[None], mask.to(q.device), **options)[0]


def packed(q_offsets, **options):
    return lambda q, k, v: attention_forward_varlen(q, k, v, q_offsets, [0, 4, KEYS], **options)


def segments(*shapes, causal=True):
    return torch.block_diag(*(torch.ones(a, b).tril(b - a if causal else b) for a, b in shapes)).bool()


# A function of TND tensors, and which keys each query sees.
CASES = {
    "padding": (masked(PADDING[0]), PADDING),
    "additive_padding": (masked(PADDING[0].float().log()), PADDING),
    "padding_by_head": (masked(SCATTERED[:, :1]), SCATTERED[:, :1]),
    "padding_throughout": (masked(BLIND_HEAD), BLIND_HEAD),
    "scattered": (masked(SCATTERED), SCATTERED),
    "additive": (masked(SCATTERED[0].float().log()), SCATTERED[0]),
    "causal": (lambda q, k, v: attention_forward(q[None], k[None], v[None], causal=True)[0], CAUSAL),
    "causal_and_padding": (masked(~PADDING[0], causal=True), CAUSAL & ~PADDING),
    "packed": (packed([0, 3, QUERIES]), segments((3, 4), (4, 5), causal=False)),
    "packed_causal": (packed([0, 3, QUERIES], causal=True), segments((3, 4), (4, 5))),
    "packed_causal_with_blind_rows": (packed([0, 5, QUERIES], causal=True), segments((5, 4), (2, 5))),
}


def row_by_row(q, k, v, seen):
    """Hidden keys never enter the arithmetic."""

    def row(token, head):
        keys, values = (x[seen[head, token], head // 2] for x in (k, v))
        return (keys @ q[token, head] * q.shape[2] ** -0.5).softmax(0) @ values

    return torch.stack([torch.stack([row(token, head) for head in range(4)]) for token in range(QUERIES)])


def with_gradients(function, q, k, v, upstream):
    out = function(*(leaves := [x.requires_grad_() for x in (q, k, v)]))
    return [x.detach().cpu().double() for x in (out, *torch.autograd.grad(out, leaves, upstream))]


@pytest.mark.parametrize("where", range(4), ids=["query", "key", "value", "upstream"])
@pytest.mark.parametrize(("function", "seen"), CASES.values(), ids=CASES)
def test_a_nan_goes_only_where_the_mathematics_sends_it(function, seen, where, device):
    seen, sizes = seen.expand(4, QUERIES, KEYS), [(QUERIES, 4), (KEYS, 2), (KEYS, 2), (QUERIES, 4)]
    tensors = [draw(*size, 8, dtype=torch.float32, seed=i) for i, size in enumerate(sizes)]
    tensors[where][2, 1, 3] = tensors[where][4, 0, 5] = torch.nan
    found = with_gradients(function, *(x.to(device, copy=True) for x in tensors))
    exact = with_gradients(lambda *qkv: row_by_row(*qkv, seen), *(x.double() for x in tensors))
    for result, expected in zip(found, exact, strict=True):
        if device != "cpu":  # an accelerator may spoil all the channels of a token
            result, expected = (x.masked_fill(x.isnan().any(2, keepdim=True), torch.nan) for x in (result, expected))
        torch.testing.assert_close(result, expected, equal_nan=True, rtol=1e-4, atol=1e-5)


def test_a_nan_result_that_the_loss_ignores_spoils_no_gradient(device):
    q, k, v = (x.to(device) for x in draw(3, 1, 5, 2, 8, dtype=torch.float32))
    k[:, -1] = torch.inf
    out = attention_forward(*(leaves := [x.detach().requires_grad_() for x in (q, k, v)]), causal=True)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(out[:, :-1].sum(), leaves))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("causal", [False, True])
def test_a_bad_bias_spoils_only_its_row_and_the_keys_that_it_sees(bad, causal, device):
    mask = PADDING.float().log().masked_fill(torch.eye(QUERIES, KEYS).flip(1).bool(), -torch.inf)
    mask[3, 1] = mask[1, 6] = bad  # causality hides the second
    seen, bad_rows = (mask != -torch.inf) & (CAUSAL | (not causal)), [3] if causal else [1, 3]
    sizes = [(QUERIES, 4), (KEYS, 2), (KEYS, 2), (QUERIES, 4)]
    tensors = [draw(*size, 8, dtype=torch.float32, seed=i) for i, size in enumerate(sizes)]
    found = with_gradients(masked(mask, causal=causal), *(x.to(device, copy=True) for x in tensors))
    tensors[0][bad_rows] = torch.nan
    exact = with_gradients(lambda *qkv: row_by_row(*qkv, seen.expand(4, -1, -1)), *(x.double() for x in tensors))
    torch.testing.assert_close(found, exact, equal_nan=True, rtol=1e-4, atol=1e-5)
