"""A small model with the names and habits of Wan's."""

import torch
from torch import nn
from torch.nn.functional import gelu, scaled_dot_product_attention

WIDTH, HIDDEN, HEADS = 32, 72, 2


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_heads, self.head_dim = HEADS, WIDTH // HEADS
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=name != "k") for name in "qkvo")

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (HEADS, -1)) for layer in (self.q, self.k, self.v))
        if hasattr(self, "fa_quant"):
            return self.o(self.fa_quant(q, k, v, layout="BSND").flatten(2))
        return self.o(scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.self_attn = nn.LayerNorm(WIDTH), Attention()
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        x = x + self.self_attn(self.norm(x))
        return x + self.down(gelu(self.up(x)))


class Toy(nn.Module):
    def __init__(self, dtype=torch.bfloat16):
        super().__init__()
        self.blocks, self.head = nn.Sequential(Block()), nn.Linear(WIDTH, 5)
        generator = torch.Generator().manual_seed(0)
        for parameter in self.parameters():
            parameter.data = (torch.randn(parameter.shape, generator=generator) / 5).bfloat16().to(dtype)

    def forward(self, x):
        return self.head(self.blocks(x))


def tokens(*shape, dtype=torch.bfloat16):
    return torch.randn(shape or (2, 9, WIDTH), generator=torch.Generator().manual_seed(1)).to(dtype)


def simulated_input(weight, is_mx):
    """The exporter's simulation scales int8 inputs by column, not by row. On a diagonal matrix that is the same."""
    x = tokens(7, weight.shape[1], dtype=torch.float32)
    return x if is_mx else x[0].diag()
