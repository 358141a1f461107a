"""Calls that between them launch every Triton kernel. Their shapes are a model's, as far as the compiler can see."""

import torch

from mindiesd._cuda import backward, linear, steps, support
from mindiesd._cuda.kernels.attention import attend_run
from mindiesd._cuda.kernels.linear import round_to_mxfp8
from mindiesd._cuda.run import Run
from mindiesd.testing.record import find_operator

NAMES = ("attention", "gradients", "means", "gradients_of_means", "selection", "clustering", "summaries", "layers")
NAMES += ("attention_8bit", "linear_8bit")
TOKENS, GROUP = 2048, 32


def as_on_cuda(name):
    operator, cuda = find_operator(name), torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    return lambda **arguments: operator.redispatch(cuda, **arguments)


def _operands(dtype, size, block, device="cpu"):
    x, blocks = torch.zeros(1, 2, TOKENS, size, dtype=dtype, device=device), -(-TOKENS // block)
    indices = torch.zeros(blocks, 2, blocks, dtype=torch.int32, device=device)
    return x, x.new_zeros(1, 2, TOKENS, dtype=torch.float32), indices, indices.new_zeros(blocks, 2)


def _means(x, block):
    keys, values, _ = steps.empty_pools(x, x, block, GROUP)
    return keys, values, x.new_zeros(keys.shape[:3], dtype=torch.float32), x.new_zeros(1, 2, x.shape[3], x.shape[3])


def attention(dtype, size, block):
    x, lse, *tables = _operands(dtype, size, block)
    attend_run(Run(x, x, x, *(table.transpose(0, 1)[None] for table in tables), x, lse, block, block, 0.1))


def attention_8bit(dtype, size, block):
    x, _, *tables = _operands(dtype, size, block)
    as_on_cuda("mindiesd_internal::attend_8bit")(
        **dict.fromkeys(("query", "key", "value"), x),
        **dict(zip(("blocks", "counts"), tables, strict=True)),
        **dict.fromkeys(("key_means", "value_means", "bias", "slope")),
        **{"block": block + -block % 64, "scale": 0.1, "precision": "mix", "rotate": False},
    )


def linear_8bit(dtype, size, block):
    x, weight = torch.zeros(TOKENS, 128, dtype=dtype), torch.zeros(32, 128, dtype=torch.int8)
    if (support.capability(x.device) or 0) >= 89:
        round_to_mxfp8(x, torch.zeros(32, 4, dtype=torch.uint8))
    linear.linear_int8(x, weight, torch.zeros(32, 1), x[0, :32])


def gradients(dtype, size, block, device="cpu"):
    x, lse, *tables = _operands(dtype, size, block, device)
    backward.attend_backward(x, lse, x, x, x, x, lse, *tables, [block, block], None, None, 0.1, True)


def means(dtype, size, block):
    x, lse, indices, _ = _operands(dtype, size, block)
    steps.pool_groups(x, x, block, GROUP)
    steps.STEPS["merge_means"](x, lse, x, indices.transpose(0, 1)[None].bool(), *_means(x, block), block, GROUP, 0.1)


def gradients_of_means(dtype, size, block, device="cpu"):
    x, lse, indices, _ = _operands(dtype, size, block, device)
    kept = indices.transpose(0, 1)[None].bool()
    steps.means_backward(x, lse, x, lse, x, x, kept, None, *_means(x, block), block, GROUP, 0.1)


def selection(dtype, size, block):
    x, order = _operands(dtype, size, block)[0], torch.arange(TOKENS)
    _, pooled = steps.reorder_and_pool(x, order, order, block)
    protected = torch.zeros(pooled.shape[2], dtype=torch.bool)
    steps.best_blocks(pooled, pooled, protected, protected, 1.0, 1)


def clustering(dtype, size, block):
    x, metric, order = _operands(dtype, size, block)[0], torch.zeros(1, 2, size, size), torch.arange(TOKENS)
    steps.STEPS["token_features"](x, x, order, metric)
    steps.STEPS["cluster_tokens"](x.new_zeros(1, 2, TOKENS, 32), order, block, GROUP)
    steps.STEPS["complete_order"](order.int(), None)


def summaries(dtype, size, block):
    x, metric, order = _operands(dtype, size, block)[0], torch.zeros(1, 2, size, size), torch.arange(TOKENS)
    _, pooled, lengths = steps.reorder_and_measure(x, order, order, GROUP)
    keys, values, bias, harm, slope = steps.STEPS["summarise_groups"](x, x, metric, TOKENS, block, GROUP, 1.0)
    steps.STEPS["summaries_backward"](x, x, metric, keys, values, bias, slope, TOKENS, block, GROUP, 1.0)
    steps.STEPS["limit_slope"](slope, lengths, metric)
    mask = steps.STEPS["harmful_blocks"](torch.zeros(1, 2, 9, 9), 5, 9, 9)
    steps.STEPS["list_blocks"](mask, mask.int(), mask[..., 0].int())
    steps.STEPS["block_harm"](pooled, keys, bias, harm, 9, 9, [4, 4], 1.0)


def layers(dtype, size, block):
    x, table = torch.zeros(1, 3, 40 * size, dtype=dtype), torch.zeros(1, 1, 40 * size)
    as_on_cuda("mindiesd::adaln_v2")(x=x, scale=table, shift=table, weight=table[0, 0], bias=table[0, 0])
    as_on_cuda("mindiesd::fast_gelu")(x=x)
    for mode in (0, 1):
        as_on_cuda("mindiesd::rope")(query=x[..., :96], key=table[..., :96], value=table[..., :96], mode=mode)
