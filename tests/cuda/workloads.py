"""Calls that between them launch every Triton kernel. Their shapes are a model's, as far as the compiler can see."""

import torch

from mindiesd._cuda import backward, linear, steps, support
from mindiesd._cuda.attend_8bit import attend_codes
from mindiesd._cuda.kernels.attention import attend_run
from mindiesd._cuda.kernels.linear import round_to_mxfp8
from mindiesd._cuda.kernels.reorder import round_operands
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
    order, block = torch.arange(TOKENS).int(), block + -block % 64
    steps.STEPS["reorder_operands"](x, x, x, order, order, GROUP, None, True)
    attend_codes(x, *round_operands(x, x), *tables, TOKENS, block, 0.1)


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
    kept, (*others, slope) = indices.transpose(0, 1)[None].bool(), _means(x, block)
    steps.STEPS["merge_means"](x, lse, x, kept, *others, slope, block, GROUP, 0.1)
    steps.STEPS["merge_and_undo"](x, lse, lse.int(), True, x, kept, *others, slope.float(), block, GROUP, 0.1)


def gradients_of_means(dtype, size, block, device="cpu"):
    x, lse, indices, _ = _operands(dtype, size, block, device)
    kept = indices.transpose(0, 1)[None].bool()
    steps.means_backward(x, lse, x, lse, x, x, kept, None, *_means(x, block), block, GROUP, 0.1)


def selection(dtype, size, block):
    x, order = _operands(dtype, size, block)[0], torch.arange(TOKENS).int()
    steps.STEPS["reorder"](x, order, True, True)
    pooled = steps.STEPS["reorder_operands"](x, x, x, order, order, block, block, False)[3]
    protected = torch.zeros(pooled.shape[2], dtype=torch.bool)
    steps.best_blocks(pooled, pooled, protected, protected, 1.0, 1)


def clustering(dtype, size, block):
    x, metric, order = _operands(dtype, size, block)[0], torch.zeros(1, 2, size, size), torch.arange(TOKENS)
    steps.STEPS["token_features"](x, x, order, metric)
    steps.STEPS["cluster_tokens"](x.new_zeros(1, 2, TOKENS, 32), order, block, GROUP)


def summaries(dtype, size, block):
    x, metric, order = _operands(dtype, size, block)[0], torch.zeros(1, 2, size, size), torch.arange(TOKENS).int()
    *_, pooled, lengths = steps.STEPS["reorder_operands"](x, x, x, order, order, GROUP, None, False)
    steps.STEPS["score_metric"](x, None, TOKENS, 1.0)
    operands, settings = (x, x, metric, lengths), (TOKENS, block, GROUP, 1.0)
    keys, values, bias, harm, slope = steps.STEPS["summarise_groups"](*operands, *settings)
    steps.STEPS["summaries_backward"](*operands, keys, values, bias, slope, *settings)
    mask = steps.STEPS["harmful_blocks"](torch.zeros(1, 2, 9, 9), 5, 9, 9)
    steps.STEPS["list_blocks"](mask, mask.int(), mask[..., 0].int())
    steps.STEPS["block_harm"](pooled, keys, bias, harm, 9, 9, [4, 4], 1.0)


def layers(dtype, size, block):
    x, table = torch.zeros(1, 3, 40 * size, dtype=dtype), torch.zeros(1, 1, 40 * size)
    as_on_cuda("mindiesd::adaln_v2")(x=x, scale=table, shift=table, weight=table[0, 0], bias=table[0, 0])
    as_on_cuda("mindiesd::fast_gelu")(x=x)
    for mode in (0, 1):
        as_on_cuda("mindiesd::rope")(query=x[..., :96], key=table[..., :96], value=table[..., :96], mode=mode)
