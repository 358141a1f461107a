"""diffusers' real transformers at tiny sizes, with seeded random weights, and their inputs."""

import torch
from diffusers import (
    FluxTransformer2DModel,
    HunyuanVideoTransformer3DModel,
    QwenImageTransformer2DModel,
    WanTransformer3DModel,
)

TEXT, FRAMES, HEIGHT, WIDTH = 7, 3, 8, 10
HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}


def wan(**changes):
    torch.manual_seed(0)
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16, "num_layers": 2}
    return WanTransformer3DModel(**HEADS | sizes | {"rope_max_seq_len": 32} | changes).eval()


def hunyuan(**changes):
    torch.manual_seed(0)
    layers = {"num_layers": 1, "num_single_layers": 1, "num_refiner_layers": 1}
    sizes = {"in_channels": 4, "out_channels": 4, "text_embed_dim": 8, "pooled_projection_dim": 8, "mlp_ratio": 1.0}
    return HunyuanVideoTransformer3DModel(**HEADS | layers | sizes | {"rope_axes_dim": (4, 6, 6)} | changes).eval()


def flux(**changes):
    torch.manual_seed(0)
    sizes = {"in_channels": 4, "joint_attention_dim": 8, "pooled_projection_dim": 8, "axes_dims_rope": (4, 6, 6)}
    return FluxTransformer2DModel(**HEADS | {"num_layers": 1, "num_single_layers": 1} | sizes | changes).eval()


def qwen_image(**changes):
    torch.manual_seed(0)
    sizes = {"in_channels": 4, "out_channels": 1, "joint_attention_dim": 8, "axes_dims_rope": (4, 6, 6)}
    return QwenImageTransformer2DModel(**HEADS | {"num_layers": 2} | sizes | changes).eval()


# The inputs are in the order of each forward method's parameters. They hold two samples, and `timestep` is one number
# or a pair. Heights and widths count tokens.


def wan_inputs(timestep=900.0, frames=FRAMES, height=HEIGHT, width=WIDTH):
    torch.manual_seed(1)
    return {
        "hidden_states": torch.randn(2, 4, frames, 2 * height, 2 * width),
        "timestep": torch.ones(2) * torch.tensor(timestep),
        "encoder_hidden_states": torch.randn(2, TEXT, 8),
    }


def hunyuan_inputs(timestep=900.0, lengths=(5, 2), **grid):
    return wan_inputs(timestep, **grid) | {
        "encoder_attention_mask": (torch.arange(TEXT) < torch.tensor(lengths)[:, None]).float(),
        "pooled_projections": torch.randn(2, 8),
        "guidance": torch.full((2,), 6000.0),
    }


def image_ids(height, width, image=0):
    return torch.tensor([[image, y, x] for y in range(height) for x in range(width)], dtype=torch.float32)


def flux_inputs(timestep=900.0, ids=None):
    ids = image_ids(16, 10) if ids is None else ids
    torch.manual_seed(1)
    return {
        "hidden_states": torch.randn(2, len(ids), 4),
        "encoder_hidden_states": torch.randn(2, TEXT, 8),
        "pooled_projections": torch.randn(2, 8),
        "timestep": torch.ones(2) * torch.tensor(timestep) / 1000,
        "img_ids": ids,
        "txt_ids": torch.zeros(TEXT, 3),
    }


def qwen_image_inputs(timestep=900.0, height=HEIGHT, width=WIDTH):
    torch.manual_seed(1)
    return {
        "hidden_states": torch.randn(2, height * width, 4),
        "encoder_hidden_states": torch.randn(2, TEXT, 8),
        "encoder_hidden_states_mask": None,
        "timestep": torch.ones(2) * torch.tensor(timestep) / 1000,
        "img_shapes": [(1, height, width)] * 2,
    }


VIDEO, IMAGE = [(FRAMES, HEIGHT, WIDTH)], [(1, 16, 10)]
# Those that RainFusion supports, with their inputs and token grids.
MODELS = {
    "wan": (wan, wan_inputs, VIDEO),
    "hunyuan": (hunyuan, hunyuan_inputs, VIDEO),
    "flux": (flux, flux_inputs, IMAGE),
}
