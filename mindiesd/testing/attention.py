"""The records of the two block-sparse attention operators."""

import torch

from .. import ops
from . import attention_reference
from .attention_case import AttentionCase as Case
from .record import ATTENTION_KERNELS, Arguments, Invalid, Record, Sample, with_arguments, with_edit

CASES = {
    "ragged_last_block": Case(),
    "head_size_128": Case(q_lens=(520,), kv_lens=(900,), head_size=128),
    "packed_batch": Case(q_lens=(130, 1, 257, 257), kv_lens=(260, 1, 129, 129), density=0.8),
    "padded_batch": Case(q_lens=(200, 70, 200), kv_lens=(140, 300, 300), layout="BNSD", head_size=128),
    "even_batch": Case(q_lens=(256, 256), kv_lens=(256, 256), layout="BNSD"),
    "grouped_heads": Case(heads=4, kv_heads=2, index_dtype=torch.int32),
    "fused_qkv": Case(heads=4, kv_heads=1, fused=True),
    "fused_qkv_bnsd": Case(q_lens=(150, 150), kv_lens=(150, 150), layout="BNSD", fused=True),
    "large_blocks": Case(q_lens=(600,), kv_lens=(800,), block=(256, 384)),
    "one_huge_block": Case(block=(2**62, 2**62), density=1),
    "odd_query_block": Case(block=(50, 128), head_size=80),
    "small_blocks": Case(q_lens=(45,), kv_lens=(61,), block=(7, 5), head_size=33, heads=3, kv_heads=1),
    "uneven_key_block": Case(kv_lens=(500,), block=(64, 200), head_size=96),
    "head_size_1": Case(head_size=1),
    "head_size_256": Case(head_size=256),
    "one_token": Case(q_lens=(1,), kv_lens=(1,), density=1),
    "mostly_unselected": Case(q_lens=(600,), kv_lens=(300,), density=0.15),
    "nothing_selected": Case(density=0),
    "no_queries": Case(q_lens=(0,)),
    "no_keys": Case(kv_lens=(0,)),
    "empty_samples": Case(q_lens=(0, 140, 20), kv_lens=(30, 140, 0)),
    "large_scores": Case(magnitude=30, scale=1.0),
    "huge_scores": Case(magnitude=5000, scale=1000.0, head_size=128),
    "negative_scale": Case(scale=-0.3),
    "zero_scale": Case(scale=0.0),
}


def _shared_invalid(block: str, q_lens: str, kv_lens: str, kv_heads: str, scale: str) -> tuple[Invalid, ...]:
    def as_bnsd(arguments: Arguments) -> Arguments:
        operands = {name: arguments[name].transpose(0, 1)[None] for name in ("query", "key", "value")}
        return arguments | operands | {"q_input_layout": "BNSD", "kv_input_layout": "BNSD"}

    def two_key_samples(arguments: Arguments) -> Arguments:
        arguments = as_bnsd(arguments)
        return arguments | {name: arguments[name].expand(2, -1, -1, -1) for name in ("key", "value")}

    qkv = ("query", "key", "value")
    return (
        with_edit("query_rank", "query must have 3 dimensions", lambda x: x[None], "query"),
        with_edit("key_rank", "key must have 3 dimensions", lambda x: x[0], "key"),
        with_edit("integer_query", "query must be float32, float16 or bfloat16", lambda x: x.int(), *qkv),
        with_edit("mixed_dtypes", "value must have query's dtype", lambda x: x.float(), "value"),
        with_edit("head_size_differs", "key must have query's head size", lambda x: x[..., :32], "key"),
        with_edit("head_size_320", "head size must be between 1 and 256", lambda x: x.repeat(1, 1, 5), *qkv),
        with_edit("head_size_0", "head size must be between 1 and 256", lambda x: x[..., :0], *qkv),
        with_edit("absurd_size", r"query must have fewer than 2\^34", lambda x: x[:1].expand(2**29, -1, -1), *qkv),
        with_edit("short_value", "value must have key's shape", lambda x: x[:-1], "value"),
        with_edit("heads_do_not_divide", "key's head count must divide", lambda x: x[:, :1].expand(-1, 3, -1), "query"),
        with_edit("no_key_heads", "key's head count must divide", lambda x: x[:, :0], "key", "value"),
        with_arguments("layout", "q_input_layout must be 'TND' or 'BNSD', got 'BSH'", q_input_layout="BSH"),
        with_arguments("layouts_differ", "kv_input_layout must equal", kv_input_layout="BNSD"),
        with_arguments("head_count", f"{kv_heads} must be key's head count, 2", **{kv_heads: 4}),
        with_arguments("zero_block", f"{block} must be two positive sizes", **{block: [128, 0]}),
        with_arguments("one_block_size", f"{block} must be two positive sizes", **{block: [128]}),
        with_arguments("nan_scale", f"{scale} must be finite", **{scale: float("nan")}),
        with_arguments("short_lengths", f"{q_lens} must sum to the 300", **{q_lens: [299]}),
        with_arguments("negative_length", f"{kv_lens} must hold per-sample", **{kv_lens: [-1, 301]}),
        with_arguments("cumulative_lengths", f"{q_lens} .* look cumulative", **{q_lens: [100, 300]}),
        with_arguments("sample_counts_differ", "same number of samples", **{kv_lens: [100, 200]}),
        Invalid("batches_differ", two_key_samples, "key must have query's batch size"),
        Invalid("length_past_padding", lambda a: as_bnsd(a) | {q_lens: [301]}, f"{q_lens} .* between 0 and 300"),
        Invalid("too_many_lengths", lambda a: as_bnsd(a) | {kv_lens: [9, 9]}, f"{kv_lens} must hold one length"),
    )


def _reserved_tensor(name: str) -> Invalid:
    return Invalid(name, lambda arguments: arguments | {name: arguments["query"]}, f"{name} must be None")


RAINFUSION = Record(
    name="rainfusionattention",
    operators=("mindie::rainfusionattention_mindie_sd", "mindiesd::rainfusionattention"),
    reference=attention_reference.rainfusion,
    samples=tuple(Sample(name, case.with_tables, case.runs_on_npu) for name, case in CASES.items()),
    invalid=(
        *_shared_invalid("blockshape", "actual_seq_qlen", "actual_seq_kvlen", "head_num", "scale"),
        with_edit("missing_row", r"select_idx must have shape \[3, 2, width\]", lambda x: x[:2], "select_idx"),
        with_edit("missing_head", r"select_num_idx must have shape \[3, 2\]", lambda x: x[:, :1], "select_num_idx"),
        with_edit("table_rank", "select_idx must have shape", lambda x: x[0, 0, 0], "select_idx"),
        with_edit("absurd_table", r"at most 2\^32 pairs", lambda x: x[..., :1].expand(-1, -1, 2**40), "select_idx"),
        with_edit("float_table", "select_idx must be int32 or int64", lambda x: x.float(), "select_idx"),
        _reserved_tensor("attn_mask"),
        _reserved_tensor("block_table"),
        with_arguments("mask_type", "mask_type is reserved", mask_type=3),
        with_arguments("block_size", "block_size is reserved", block_size=128),
    ),
    wrapper=ops.rain_fusion_attention,
    summary="Attention over listed key blocks",
    npu="`aclnnRainFusionAttention`; on 950 `aclnnBlockSparseAttention`",
    implementation=ATTENTION_KERNELS,
    workload=None,
    nan_on_npu=(1,),
    npu_takes_float32=False,
)

BLOCK_SPARSE = Record(
    name="block_sparse_attention",
    operators=("mindiesd::block_sparse_attention",),
    reference=attention_reference.block_sparse,
    samples=(
        *(Sample(name, case.with_mask, case.runs_on_npu) for name, case in CASES.items()),
        Sample("no_mask", lambda dtype: CASES["packed_batch"].with_mask(dtype) | {"block_sparse_mask": None}),
    ),
    invalid=(
        *_shared_invalid(
            "block_shape", "actual_seq_lengths", "actual_seq_lengths_kv", "num_key_value_heads", "scale_value"
        ),
        with_edit("mask_shape", r"mask must have shape \[1, 2, 3, 3\]", lambda x: x[..., :2], "block_sparse_mask"),
        with_edit("float_mask", "block_sparse_mask must be int8", lambda x: x.to(torch.float32), "block_sparse_mask"),
        with_arguments("lse_flag", "softmax_lse_flag must be 0 or 1", softmax_lse_flag=2),
        *(_reserved_tensor(f"{operand}_dequant_scale") for operand in "qkv"),
    ),
    wrapper=ops.block_sparse_attention,
    summary="The same from a block mask",
    npu="`aclnnBlockSparseAttention`",
    implementation=ATTENTION_KERNELS,
    workload=None,
    npu_takes_float32=False,
)
