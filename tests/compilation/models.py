"""diffusers' own transformers at small sizes, with random weights. Each maker returns a model and its arguments."""

import torch
from diffusers import (
    FluxTransformer2DModel,
    HunyuanVideoTransformer3DModel,
    QwenImageTransformer2DModel,
    WanTransformer3DModel,
)

HEADS = {"num_attention_heads": 3, "attention_head_dim": 16}


def wan(blocks=1, size=4):
    model = WanTransformer3DModel(**HEADS, in_channels=4, out_channels=4, text_dim=8, ffn_dim=24, num_layers=blocks)
    return model, {
        "hidden_states": torch.randn(2, 4, 3, 10, 2 * size),
        "timestep": torch.tensor([500, 20]),
        "encoder_hidden_states": torch.randn(2, 7, 8),
    }


def flux(blocks=1, size=4):
    model = FluxTransformer2DModel(
        **HEADS,
        in_channels=4,
        num_layers=blocks,
        num_single_layers=blocks,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 6, 6),
    )
    return model, {
        "hidden_states": torch.randn(2, 5 * size, 4),
        "encoder_hidden_states": torch.randn(2, 7, 8),
        "pooled_projections": torch.randn(2, 8),
        "timestep": torch.tensor([0.5, 0.25]),
        "img_ids": torch.cartesian_prod(torch.zeros(1), torch.arange(5.0), torch.arange(float(size))),
        "txt_ids": torch.zeros(7, 3),
    }


def qwen_image(blocks=1, size=4):
    model = QwenImageTransformer2DModel(
        **HEADS, in_channels=4, out_channels=1, num_layers=blocks, joint_attention_dim=8, axes_dims_rope=(4, 6, 6)
    )
    return model, {
        "hidden_states": torch.randn(2, 5 * size, 4),
        "encoder_hidden_states": torch.randn(2, 7, 8),
        "timestep": torch.tensor([0.5, 0.25]),
        "img_shapes": [(1, 5, size)] * 2,
    }


def hunyuan_video(blocks=1, size=4):
    model = HunyuanVideoTransformer3DModel(
        **HEADS,
        in_channels=4,
        out_channels=4,
        num_layers=blocks,
        num_single_layers=0,
        num_refiner_layers=0,
        guidance_embeds=False,
        text_embed_dim=8,
        pooled_projection_dim=8,
        rope_axes_dim=(4, 6, 6),
    )
    return model, {
        "hidden_states": torch.randn(2, 4, 3, 10, 2 * size),
        "timestep": torch.tensor([500, 20]),
        "encoder_hidden_states": torch.randn(2, 7, 8),
        "encoder_attention_mask": torch.arange(7) < torch.tensor([[7], [4]]),
        "pooled_projections": torch.randn(2, 8),
    }
