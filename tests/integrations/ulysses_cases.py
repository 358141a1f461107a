"""What each rank runs. All ranks draw the same whole tensors, so each can work out the one-process result."""

import mindiesd
from mindiesd.integrations.distributed import ulysses_attention

# isort: split
import pytest
import torch
import torch.distributed as dist

from ..sparse import reference
from .host_reads import HostReads

TOKENS = 5 + 3 * 8 * 10
SPARSE = {"sparse_type": "rf_v2", "sparsity": 0.7, "txt_len": 5, "latent_shape_q": (3, 8, 10), "block_size": 16}


def operands(heads=4, kv_heads=4, keys=TOKENS, layout="BNSD", dtype=torch.float32):
    torch.manual_seed(0)
    sizes = ((heads, TOKENS), (kv_heads, keys), (kv_heads, keys))
    return [torch.randn(2, *size, 8).to(dtype).transpose(2, layout.index("S")) for size in sizes]


def nearly_even(tokens, group=None):
    return [len(part) for part in torch.arange(tokens).tensor_split(dist.get_world_size(group))]


def shards(tensors, axis=2, group=None, lengths=None):
    parts = (x.split(lengths or nearly_even(x.shape[axis], group), axis) for x in tensors)
    return [part[dist.get_rank(group)].detach().clone() for part in parts]


def matches_one_process(options, shape, lengths=None, known=False, group=None):
    """The result and all three gradients."""
    layout = options.get("input_layout", "BNSD")
    whole = [x.requires_grad_() for x in operands(layout=layout, **shape)]
    wanted = mindiesd.sparse_attention(*whole, **options)
    gradient = torch.randn_like(wanted)
    wanted = [wanted, *torch.autograd.grad(wanted, whole, gradient)]

    *own, own_gradient = shards([*whole, gradient], layout.index("S"), group, lengths)
    own = [x.requires_grad_() for x in own]
    out = ulysses_attention(*own, group=group, shard_lengths=lengths if known else None, **options)
    results = [out, *torch.autograd.grad(out, own, own_gradient)]
    torch.testing.assert_close(results, shards(wanted, layout.index("S"), group, lengths))


def matches_the_reference():
    q, k, v = operands()
    clips = [(5, 3, 8, 10)]
    mask = reference.token_mask(q, k, clips, clips, 0.7, 8**-0.5, block=16)
    assert not mask.all()
    wanted = reference.attention(q, k, v, mask, 8**-0.5, torch.float32)
    torch.testing.assert_close(ulysses_attention(*shards([q, k, v]), **SPARSE), *shards([wanted]))


def masks():
    torch.manual_seed(1)
    padding = torch.arange(TOKENS) < torch.tensor([TOKENS, 100]).view(2, 1, 1, 1)
    for mask in (padding, padding[1, 0, 0], torch.randn(4, TOKENS, TOKENS)):
        matches_one_process({"attn_mask": mask}, {})
        with pytest.raises(mindiesd.ParametersInvalid, match="checksum of attn_mask"):
            ulysses_attention(*shards(operands()), attn_mask=mask.roll(dist.get_rank(), -1))
    matches_one_process({"attn_mask": torch.zeros(()).expand(TOKENS, TOKENS)}, {})
    with pytest.raises(mindiesd.ParametersInvalid, match="must broadcast"):  # and not for want of memory
        ulysses_attention(*shards(operands()), attn_mask=padding.expand(2, 4, 2**40, TOKENS))


def subgroups():
    """Two groups work at once on different problems, and a lone rank on its own."""
    even, odd, lone = (dist.new_group(members) for members in ([0, 2], [1, 3], [3]))
    own, other, options = (odd, even, {}) if dist.get_rank() % 2 else (even, odd, SPARSE)
    matches_one_process(options, {"heads": 6, "kv_heads": 3}, group=own)
    with pytest.raises(mindiesd.ParametersInvalid, match="belongs to"):
        ulysses_attention(*operands(), group=other)
    if dist.get_rank() == 3:
        matches_one_process(SPARSE | {"input_layout": "BSND"}, {}, group=lone)


def autocast():
    q, k, v = operands()
    with torch.autocast("cpu", torch.bfloat16):
        wanted = mindiesd.sparse_attention(q, k, v.bfloat16(), **SPARSE)
        torch.testing.assert_close(ulysses_attention(*shards([q, k, v.bfloat16()]), **SPARSE), *shards([wanted]))


def communication(known):
    own, lengths = shards(operands()), nearly_even(TOKENS) if known else None
    with torch.autograd.profiler.profile() as profile, HostReads() as reads:
        ulysses_attention(*own, shard_lengths=lengths, **SPARSE)
    collectives = [event.name for event in profile.function_events if event.name.startswith("c10d::")]
    assert collectives == ["c10d::allgather_"] * (not known) + ["c10d::alltoall_base_"] * 2
    assert reads.count == (not known)


def _each(change):
    return lambda call: {name: change(call[name]) for name in "qkv"}


# Each changes a good call, with the words that every rank must then see.
MISTAKES = {
    "heads": (_each(lambda x: x[:, :3]), "multiple of the group's . ranks, got 3"),
    "no_tensor": (lambda call: {"q": None}, "q must be a tensor"),
    "value_shape": (lambda call: {"v": call["v"][:, :, 1:]}, "v must have k's shape"),
    "layout": (lambda call: {"input_layout": "TND"}, "input_layout must be one of"),
    "head_num": (lambda call: {"head_num": 2}, "head_num must be q's head count, 4"),
    "sparsity": (lambda call: {"sparsity": 2}, "sparsity"),
    "grid": (lambda call: {"latent_shape_q": (3, 8, 9)}, "latent_shape_q"),
    "sparse_mask": (lambda call: {"attn_mask": torch.ones(TOKENS)}, "attn_mask"),
    "mask_heads": (lambda call: {"attn_mask": torch.ones(2, 1, TOKENS)}, "attn_mask must have 1 or 4 heads"),
    "mask_gradient": (lambda call: {"attn_mask": torch.ones(TOKENS, requires_grad=True)}, "not require a gradient"),
    "device": (_each(lambda x: x.to("meta")), "device of the group's"),
    "lost_token": (_each(lambda x: x[:, :, 1:]), "but the sequence has"),
}
DISAGREEMENTS = {
    "batch": (_each(lambda x: x[:1]), "the batch size is 2 on rank 0 and 1 on rank"),
    "dtype": (_each(lambda x: x.half()), "the dtype is .*float32.* on rank 0 and .*float16"),
    "gradients": (_each(lambda x: x.requires_grad_()), "requires_grad"),
    "option": (lambda call: {"scale": 0.5}, "scale is not given on rank 0 and 0.5 on rank"),
}


def raises_on_every_rank(name, everywhere):
    change, message = (MISTAKES | DISAGREEMENTS)[name]
    call = dict(zip("qkv", shards(operands()), strict=True)) | SPARSE
    if everywhere or dist.get_rank() == dist.get_world_size() - 1:
        call |= change(call)
    with pytest.raises(mindiesd.ParametersInvalid, match=message):
        ulysses_attention(**call)
    ones = torch.ones(1, 4, 1, 8)
    torch.testing.assert_close(ulysses_attention(ones, ones, ones), ones)  # the ranks are still in step


def mistakes_with_known_lengths():
    own, lengths = shards(operands()), nearly_even(TOKENS)
    with pytest.raises(mindiesd.ParametersInvalid, match="multiple of the group's"):
        ulysses_attention(*(x[:, :3] for x in own), shard_lengths=lengths)
    for wrong in ([length + 1 for length in lengths], [*lengths, 0]):
        with pytest.raises(mindiesd.ParametersInvalid, match="shard_lengths must hold"):
            ulysses_attention(*own, shard_lengths=wrong)
