"""Every family whose layout is known, at a tiny size. Each has two layers over the image or video."""

from collections.abc import Callable
from typing import NamedTuple

import diffusers
import torch
from diffusers.modular_pipelines.minimax_h3.before_denoise import MiniMaxH3PrepareLayoutStep

from .. import models
from ..models import FRAMES, HEADS, HEIGHT, IMAGE, TEXT, VIDEO, WIDTH

TOKENS = FRAMES * HEIGHT * WIDTH
WAN = {"in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16, "num_layers": 2}
PADDING = torch.arange(TEXT) < torch.tensor([[5], [2]])


class Case(NamedTuple):
    build: Callable
    inputs: Callable
    grids: list
    start: int = 0  # of the first grid, before padding is taken out


def maker(name, **sizes):
    def build():
        torch.manual_seed(0)
        return getattr(diffusers, name)(**HEADS | sizes).eval()

    return build


def wan_and(**more):
    return lambda: models.wan_inputs() | {name: torch.randn(shape) for name, shape in more.items()}


def hunyuan15_inputs():
    second = {"encoder_hidden_states_2": torch.ones(2, 3, 8), "encoder_attention_mask_2": PADDING[:, :3]}
    return wan_and(image_embeds=(2, 2, 8))() | second | {"encoder_attention_mask": PADDING}


def cogvideox_inputs(timestep=900.0):
    inputs = models.wan_inputs(timestep)
    return inputs | {"hidden_states": inputs["hidden_states"].transpose(1, 2)}


def ltx_inputs():
    inputs = models.wan_inputs() | {"hidden_states": torch.randn(2, TOKENS, 4), "encoder_attention_mask": PADDING}
    return inputs | {"num_frames": FRAMES, "height": HEIGHT, "width": WIDTH}


def ltx2_inputs():
    inputs = ltx_inputs() | {"audio_hidden_states": torch.randn(2, 40, 4), "audio_num_frames": 40}
    return inputs | {"audio_encoder_hidden_states": torch.randn(2, TEXT, 8)}


def minimax_inputs(timestep=0.1):
    """Text, a conditioning frame, audio and the video."""
    ids, tags, video, audio, text, *_ = MiniMaxH3PrepareLayoutStep.build_packed_sequence(
        torch.ones(TEXT), FRAMES, 2 * HEIGHT, 2 * WIDTH, 5, (1, 2, 2), 2, 2, 0, ("first",)
    )
    torch.manual_seed(1)
    return {
        "hidden_states": torch.randn(1, len(video), 16),
        "audio_hidden_states": torch.randn(1, len(audio), 4),
        "encoder_hidden_states": torch.randn(1, TEXT, 8),
        "timestep": torch.tensor([timestep, 0.999]),
        "timestep_indices": (torch.arange(len(ids)) < TEXT + HEIGHT * WIDTH).long(),
        "token_tags": tags,
        "position_ids": ids,
        "video_indices": video,
        "audio_indices": audio,
        "text_indices": text,
    }


def flux2_inputs():
    inputs = models.flux_inputs()
    del inputs["pooled_projections"]
    return inputs | {name: torch.nn.functional.pad(inputs[name], (0, 1))[None] for name in ("img_ids", "txt_ids")}


def qwen_inputs():
    shapes = [[(1, 16, 10), (1, 8, 8)]] * 2  # as for editing
    return models.qwen_image_inputs(height=28, width=8) | {"img_shapes": shapes, "encoder_hidden_states_mask": PADDING}


ANIMATE = {
    **{"in_channels": 12, "latent_channels": 4, "image_dim": None, "motion_encoder_size": 8},
    **{"motion_encoder_channel_sizes": {"4": 4, "8": 4}, "motion_style_dim": 4, "motion_dim": 2},
    **{"motion_encoder_dim": 4, "face_encoder_hidden_dim": 4, "face_encoder_num_heads": 2},
    "inject_face_latents_blocks": 2,
}
LTX = {"in_channels": 4, "out_channels": 4, "cross_attention_dim": 32, "caption_channels": 8, "num_layers": 2}
AUDIO = {"in_channels": 4, "out_channels": 4, "num_attention_heads": 2, "attention_head_dim": 8}
LTX2 = LTX | {f"audio_{name}": size for name, size in AUDIO.items()} | {"audio_cross_attention_dim": 16}
MINIMAX = {
    **{"hidden_size": 32, "num_layers": 2, "num_refiner_layers": 1, "ffn_dim": 16, "in_channels": 4, "text_dim": 8},
    **{"audio_in_channels": 4, "freq_dim": 8, "time_embed_hidden_dim": 8, "time_embed_dim": 8, "rope_freq_dim": 2},
}
SMALL = {"in_channels": 4, "out_channels": 4, "text_embed_dim": 8, "num_layers": 2}
HUNYUAN15 = {"num_refiner_layers": 1, "patch_size": 2, "text_embed_2_dim": 8, "image_embed_dim": 8}
FLUX2 = {"in_channels": 4, "num_layers": 1, "num_single_layers": 1, "joint_attention_dim": 8, "guidance_embeds": False}
SD3 = {"in_channels": 4, "joint_attention_dim": 8, "caption_projection_dim": 32, "pooled_projection_dim": 8}

CASES = {
    "wan": Case(models.wan, models.wan_inputs, VIDEO),
    "vace": Case(
        maker("WanVACETransformer3DModel", **WAN | {"num_layers": 1}, vace_layers=[0], vace_in_channels=4),
        wan_and(control_hidden_states=(2, 4, FRAMES, 2 * HEIGHT, 2 * WIDTH)),
        VIDEO,
    ),
    "animate": Case(
        maker("WanAnimateTransformer3DModel", **WAN | ANIMATE),
        wan_and(
            hidden_states=(2, 12, FRAMES, 2 * HEIGHT, 2 * WIDTH),
            pose_hidden_states=(2, 4, FRAMES - 1, 2 * HEIGHT, 2 * WIDTH),
            face_pixel_values=(2, 3, 5, 8, 8),
        ),
        VIDEO,
    ),
    "chronoedit": Case(maker("ChronoEditTransformer3DModel", **WAN), models.wan_inputs, VIDEO),
    "skyreels": Case(maker("SkyReelsV2Transformer3DModel", **WAN), models.wan_inputs, VIDEO),
    "hunyuan": Case(models.hunyuan, models.hunyuan_inputs, VIDEO),
    "hunyuan15": Case(
        maker("HunyuanVideo15Transformer3DModel", **SMALL | HUNYUAN15, rope_axes_dim=(4, 6, 6)), hunyuan15_inputs, VIDEO
    ),
    "cogvideox": Case(
        maker("CogVideoXTransformer3DModel", **SMALL, time_embed_dim=8, max_text_seq_length=TEXT, sample_frames=1),
        cogvideox_inputs,
        VIDEO,
        TEXT,
    ),
    "mochi": Case(
        maker("MochiTransformer3DModel", **SMALL, pooled_projection_dim=16, time_embed_dim=8),
        lambda: models.wan_inputs() | {"encoder_attention_mask": PADDING},
        VIDEO,
    ),
    "ltx": Case(maker("LTXVideoTransformer3DModel", **LTX), ltx_inputs, VIDEO),
    "ltx2": Case(maker("LTX2VideoTransformer3DModel", **LTX2), ltx2_inputs, VIDEO),
    "minimax": Case(maker("MiniMaxH3Transformer3DModel", **MINIMAX), minimax_inputs, VIDEO, TEXT + HEIGHT * WIDTH + 10),
    "flux": Case(models.flux, models.flux_inputs, IMAGE, TEXT),
    "flux2": Case(maker("Flux2Transformer2DModel", **FLUX2, axes_dims_rope=(4,) * 4), flux2_inputs, IMAGE, TEXT),
    "qwen_image": Case(models.qwen_image, qwen_inputs, [(1, 16, 10), (1, 8, 8)], TEXT),
    "sd3": Case(
        maker("SD3Transformer2DModel", **SD3, num_layers=2, pos_embed_max_size=16),
        wan_and(hidden_states=(2, 4, 32, 20), pooled_projections=(2, 8)),
        IMAGE,
    ),
}
