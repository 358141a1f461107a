"""RainFusion 2.0 token by token, in float64. Shares no code with the product."""

import math
from fractions import Fraction

import torch


def clip_order(start, frames, height, width):
    tall, wide = height - height % 8, width - width % 8
    order = [None] * (frames * height * width)
    for f in range(frames):
        for y in range(height):
            for x in range(width):
                if f == 0 and (height % 8 or width % 8):
                    p = y * width + x
                elif y < tall and x < wide:
                    p = 64 * ((y // 8) * (wide // 8) + x // 8) + 8 * (y % 8) + x % 8
                elif y >= tall:
                    p = tall * wide + (y - tall) * width + x
                else:
                    p = tall * wide + (height - tall) * width + y * (width - wide) + x - wide
                order[f * height * width + p] = start + (f * height + y) * width + x
    return order


def order_and_protected(tokens, clips, block=128, protect_first_frame=True):
    video = {token for clip in clips for token in clip_order(*clip)}
    queue = [token for token in range(tokens) if token not in video]
    order, special = [], set(queue)
    for index, clip in enumerate(clips):
        order += clip_order(*clip)
        if protect_first_frame:
            special |= set(range(clip[0], clip[0] + clip[2] * clip[3]))
        while queue and (len(order) % block or index == len(clips) - 1):
            order.append(queue.pop(0))
    return order, sorted({position // block for position, token in enumerate(order) if token in special})


def key_groups(order, block):
    """For each block, its stretches of 32 keys, as original positions."""
    return [[part.tolist() for part in tokens.split(32)] for tokens in torch.tensor(order).split(block)]


def spread(k, groups):
    distances = [k[:, :, group] - k[:, :, group].mean(2, keepdim=True) for group in groups]
    return torch.cat(distances, 2).square().sum(3).mean(2)


def token_mask(q, k, q_clips, k_clips, sparsity, scale, block=128, protect_first_frame=True, compensate=False):
    """Which keys each query sees, in the original token order. Tensors are BNSD, with equal head counts."""
    sides = []
    for x, clips in ((q, q_clips), (k, k_clips)):
        order, protected = order_and_protected(x.shape[2], clips, block, protect_first_frame)
        means = torch.stack([part.mean(2) for part in x.double()[:, :, order].split(block, dim=2)], dim=2)
        sides.append((means, protected, torch.tensor(order).argsort() // block))
    (q_means, q_protected, q_block), (k_means, k_protected, k_block) = sides
    affinity = (scale * q_means @ k_means.mT).softmax(-1)
    if compensate:
        spreads = torch.stack([spread(k.double(), groups) for groups in key_groups(order, block)], 2)
        affinity = affinity * spreads[:, :, None] ** 2
    keep = max(1, math.ceil(affinity.shape[-1] * (1 - Fraction(str(sparsity)))))
    mask = affinity.argsort(descending=True).argsort() < keep
    mask[:, :, q_protected] = True
    mask[:, :, :, k_protected] = True
    return mask[:, :, q_block][:, :, :, k_block]


def attention(q, k, v, mask, scale, dtype):
    wide = torch.promote_types(dtype, torch.float32)
    scores = (q.to(wide) @ k.to(wide).mT * scale).masked_fill(~mask, -torch.inf)
    return (scores.softmax(-1).to(dtype).to(wide) @ v.to(wide)).to(dtype)


def compensated_attention(q, k, v, mask, k_clips, block, scale, dtype):
    """Each key that a query does not see is replaced by its group's mean, which so counts once for each member."""
    wide = torch.promote_types(dtype, torch.float32)
    q, k, v = q.to(wide), k.to(wide), v.to(wide)
    pairs = torch.stack([k, v])
    means = torch.empty_like(pairs)
    for groups in key_groups(order_and_protected(k.shape[2], k_clips, block)[0], block):
        for group in groups:
            means[..., group, :] = pairs[..., group, :].mean(3, keepdim=True)
    k, v = torch.cat([pairs, means.to(dtype).to(wide)], 3)
    return attention(q, k, v, torch.cat([mask, ~mask], 3), scale, dtype)
