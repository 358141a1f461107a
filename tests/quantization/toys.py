"""Small models: one with the names and habits of Wan's own code, and two of diffusers."""

import json

import torch
from safetensors.torch import save_file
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


def wan(seed=0):
    from diffusers import WanTransformer3DModel

    torch.manual_seed(seed)
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16, "rope_max_seq_len": 32}
    return WanTransformer3DModel(num_attention_heads=2, attention_head_dim=16, num_layers=1, **sizes).eval()


def flux():
    from diffusers import FluxTransformer2DModel

    torch.manual_seed(0)
    sizes = {"in_channels": 4, "joint_attention_dim": 8, "pooled_projection_dim": 8, "axes_dims_rope": (4, 6, 6)}
    return FluxTransformer2DModel(
        1, num_attention_heads=2, attention_head_dim=16, num_layers=1, num_single_layers=1, **sizes
    )


def output(model, mode=torch.no_grad):
    """Of either of those, in float32."""
    text, time = tokens(1, 3, 8).float(), torch.tensor([0.5])
    with mode():
        if "Wan" in type(model).__name__:
            return model(tokens(1, 4, 2, 16, 16).float(), time, text).sample
        return model(tokens(1, 9, 4).float(), text, text[:, 0], time, torch.ones(9, 3), torch.zeros(3, 3)).sample


def export(model, folder, smoothed=()):
    """As a repack has it: every linear layer in int8, under the model's own names, with smoothing on the layer."""
    tensors, description = model.state_dict(), {}
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            weight = layer.weight.detach().float()
            if name in smoothed:
                tensors[f"{name}.mul_scale"] = torch.linspace(0.5, 2, layer.in_features)
                weight = weight / tensors[f"{name}.mul_scale"]
            scale = tensors[f"{name}.weight_scale"] = weight.abs().amax(1, True) / 127
            tensors[f"{name}.weight"] = (weight / scale).round().char()
            description |= dict.fromkeys([f"{name}.weight", f"{name}.weight_scale"], "W8A8_DYNAMIC")
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "quant_model_weight.safetensors")
    (folder / "quant_model_description.json").write_text(json.dumps(dict.fromkeys(tensors, "FLOAT") | description))
    return folder
