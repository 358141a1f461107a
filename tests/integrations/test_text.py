"""Text stays exact in models whose grid is not known, and in those that users register."""

import functools
import inspect
from unittest import mock

import diffusers
import pytest
import torch
from diffusers.models.transformers import transformer_flux2
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

from mindiesd import ParametersInvalid, register_family, sparse_attention, sparsify
from mindiesd.integrations.sparsify import layer

from ..models import TEXT, image_ids
from .expected import BLOCK, SMALL, assert_close
from .toys import split, tokens

pytestmark = pytest.mark.usefixtures("no_gradients")

# Each class takes the sizes and inputs that its signatures name.
SIZES = {
    **dict.fromkeys(("num_attention_heads", "num_heads", "n_heads", "n_kv_heads", "num_kv_heads"), 2),
    **dict.fromkeys(("num_key_value_heads", "text_num_attention_heads", "text_num_key_value_heads"), 2),
    **dict.fromkeys(("num_layers", "n_layers", "depth", "num_single_layers", "num_mmdit_layers", "mmdit_layers"), 1),
    **dict.fromkeys(("num_single_dit_layers", "num_refiner_layers", "n_refiner_layers", "approximator_layers"), 1),
    **dict.fromkeys(("joint_attention_dim", "text_embed_dim", "text_dim", "cap_feat_dim", "context_in_dim"), 8),
    **dict.fromkeys(("pooled_projection_dim", "time_embed_dim", "condition_dim", "text_in_dim", "text_emb_dim"), 8),
    **dict.fromkeys(("approximator_num_channels", "approximator_hidden_dim", "llm_features_dim", "adaln_dim"), 8),
    **dict.fromkeys(("hidden_size", "dim", "caption_projection_dim", "intermediate_size", "ffn_hidden_size"), 32),
    **dict.fromkeys(("axes_dims_rope", "rope_axes_dim", "axes_dim_rope", "rope_dim_list", "axes_dims"), (4, 6, 6)),
    **{"attention_head_dim": 16, "in_channels": 4, "out_channels": 4, "max_text_seq_length": TEXT},
}
IMAGE, VIDEO, TOKENS = (1, 4, 24, 20), (1, 4, 2, 12, 20), (1, 120, 4)


def inputs_for(latents):
    text, pair = torch.randn(1, TEXT, 8), torch.ones(1, 2)
    return {
        **dict.fromkeys(("encoder_hidden_states", "text_bth", "encoder_hidden_states_t5"), text),
        **dict.fromkeys(("timestep", "timesteps", "t", "guidance"), torch.ones(1)),
        **dict.fromkeys(("original_size", "target_size", "crop_coords"), pair),
        **dict.fromkeys(("pooled_projections", "pooled_embeds"), text[:, 0]),
        **{"hidden_states": latents, "x": [latents[0]], "cap_feats": [text[0]], "controlnet_cond": latents},
        **{"control_context": [latents[0]], "vision_tokens": [latents]},
        **{"img_ids": image_ids(12, 10), "txt_ids": torch.zeros(TEXT, 3), "img_shapes": [(1, 12, 10)]},
        **{"encoder_attention_mask": torch.ones(1, TEXT).bool(), "text_lens": torch.tensor([TEXT])},
    }


ROLES = torch.tensor([[3] * TEXT + [2] * 113])
PACKED = {"position_ids": torch.zeros(1, 120, 3).long(), "segment_ids": 0 * ROLES, "indicator": ROLES}
PRIOR = {"prior_token_id": torch.zeros(1, 120).long(), "prior_token_drop": torch.zeros(1).bool()}
HIDREAM = {"patch_size": 2, "caption_channels": [8, 8], "llama_layers": [0, 0], "num_routed_experts": 2}
FOUR_AXES = {"img_ids": torch.zeros(120, 4), "txt_ids": torch.zeros(TEXT, 4)}
GIST = {"min_num_gist_tokens": 8, "max_num_gist_tokens": 8, "gist_step": 8, "injection_layer_ids": ()}
SLOTS = torch.tensor([[False] * 2 + [True] * 25 + [False] * 5 + [True] * 30])  # text, a given image, text, the image
CLASSES = {
    "BriaFiboTransformer2DModel": (
        TOKENS,
        {"text_encoder_dim": 8},
        {"text_encoder_layers": [torch.ones(1, TEXT, 8)] * 2, "guidance": None, "joint_attention_kwargs": {}},
    ),
    "BriaFibo2Transformer2DModel": (IMAGE, GIST, {"encoder_hidden_states": torch.ones(1, 1, TEXT, 8)}),
    "Cosmos3OmniTransformer": (
        VIDEO,
        {"head_dim": 16, "latent_channel": 4, "patch_latent_dim": 16, "num_hidden_layers": 1, "vocab_size": 8}
        | {"rope_axes_dim": (4, 2, 2), "dtype": "float32"},
        {"input_ids": torch.arange(TEXT), "text_indexes": torch.arange(TEXT), "position_ids": torch.zeros(3, 127)}
        | {"und_len": TEXT, "sequence_length": 127, "vision_token_shapes": [(2, 6, 10)]}
        | dict.fromkeys(("vision_sequence_indexes", "vision_mse_loss_indexes"), torch.arange(TEXT, 127))
        | {"vision_timesteps": torch.ones(120), "vision_noisy_frame_indexes": [torch.arange(2)]},
    ),
    "Flux2Transformer2DModel": (
        (1, 220, 4),
        {"axes_dims_rope": (4, 4, 4, 4), "timestep_guidance_channels": 8},
        FOUR_AXES | {"img_ids": torch.zeros(220, 4), "kv_cache_mode": "extract", "num_ref_tokens": 100},
    ),
    "Flux3Transformer2DModel": (TOKENS, {"axes_dims_rope": (4, 4, 4, 4)}, FOUR_AXES),
    "HunyuanVideoFramepackTransformer3DModel": (
        VIDEO,
        {"has_image_proj": True, "image_proj_dim": 8, "has_clean_x_embedder": True},
        {"image_embeds": torch.ones(1, 3, 8), "indices_latents": torch.arange(2)}
        | {f"latents_{x}": torch.ones(1, 4, 4, 12, 20) for x in ("clean", "history_2x", "history_4x")}
        | {f"indices_latents_{x}": torch.arange(4) for x in ("clean", "history_2x", "history_4x")},
    ),
    "JoyImageEditPlusTransformer3DModel": ((1, 120, 4, 1, 2, 2), {}, {"shape_list": [[(1, 12, 10)]]}),
    "Krea2Transformer2DModel": (
        TOKENS,
        {"text_hidden_dim": 8, "num_text_layers": 2, "text_intermediate_size": 8},
        {"encoder_hidden_states": torch.ones(1, TEXT, 2, 8), "position_ids": torch.zeros(127, 3)},
    ),
    "QwenImage21Transformer2DModel": (
        (1, 220, 4),
        {},
        {"encoder_hidden_states": torch.ones(1, 32, 8), "img_shapes": [[(1, 10, 10), (1, 12, 10)]], "img_mask": SLOTS},
    ),
    "ZImageControlNetModel": (
        (1, 4, 1, 32, 32),
        {"control_layers_places": [0], "control_refiner_layers_places": [0], "control_in_dim": 4},
    ),
    "AuraFlowTransformer2DModel": (IMAGE,),
    "BriaTransformer2DModel": (TOKENS, {"pooled_projection_dim": None}, {"guidance": None}),
    "ChromaTransformer2DModel": (TOKENS,),
    "CogView3PlusTransformer2DModel": (IMAGE,),
    "CogView4Transformer2DModel": (IMAGE, {"rope_axes_dim": (32, 32)}),
    "ConsisIDTransformer3DModel": ((1, 2, 4, 12, 20), {"sample_frames": 1}),
    "EasyAnimateTransformer3DModel": (VIDEO, {"patch_size": 2}, {"encoder_hidden_states_t5": None}),
    "ErnieImageTransformer2DModel": ((1, 4, 12, 10),),
    "FluxControlNetModel": (TOKENS, {}, {"guidance": None}),
    "GlmImageTransformer2DModel": (IMAGE, {}, PRIOR),
    "HiDreamImageTransformer2DModel": (
        (1, 4, 20, 20),
        HIDREAM | {"axes_dims_rope": (8, 4, 4), "max_resolution": (20, 20)},
        {"encoder_hidden_states_llama3": torch.ones(1, 1, TEXT, 8), "img_ids": None},
    ),
    "HunyuanImageTransformer2DModel": ((1, 4, 12, 10), {"rope_axes_dim": (8, 8)}, {"guidance": None}),
    "Ideogram4Transformer2DModel": (
        TOKENS,
        {"mrope_section": (2, 2, 2)},
        PACKED | {"encoder_hidden_states": torch.ones(1, 120, 8)},
    ),
    "JoyImageEditTransformer3DModel": (VIDEO,),
    "LongCatImageTransformer2DModel": (TOKENS,),
    "Lumina2Transformer2DModel": (IMAGE,),
    "MotifVideoTransformer3DModel": (VIDEO,),
    "NucleusMoEImageTransformer2DModel": (TOKENS, {"moe_enabled": False, "patch_size": 1}),
    "OvisImageTransformer2DModel": (TOKENS,),
    "PAN2Transformer3DModel": (VIDEO,),
    "PRXTransformer2DModel": (IMAGE, {"axes_dim": [8, 8]}),
    "QwenImageControlNetModel": (TOKENS,),
    "SD3ControlNetModel": (IMAGE,),
    "ZImageTransformer2DModel": ((1, 4, 1, 32, 32),),
}


def named_by(function, offered):
    return {name: x for name, x in offered.items() if name in inspect.signature(function).parameters}


@pytest.mark.parametrize("name", CLASSES)
def test_every_token_that_does_not_depend_on_the_image_stays_exact(name):
    def calls_for(seed):
        torch.manual_seed(0)
        offered = inputs_for(torch.randn(shape, generator=torch.Generator().manual_seed(seed))) | inputs
        with mock.patch.object(layer, "attend_sparsely", wraps=layer.attend_sparsely) as spy:
            model(**named_by(model.forward, offered))
        return [(*call.args[:2], call.args[4]) for call in spy.call_args_list]

    (shape, sizes, inputs), kind = (*CLASSES[name], {}, {})[:3], getattr(diffusers, name)
    model = kind(**named_by(kind.__init__, SIZES) | sizes).eval()
    if name == "Flux2Transformer2DModel":
        model.transformer_blocks[0].attn.set_processor(transformer_flux2.Flux2KVAttnProcessor())
        model.single_transformer_blocks[0].attn.set_processor(transformer_flux2.Flux2KVParallelSelfAttnProcessor())
    if name == "ZImageControlNetModel":
        whole = diffusers.ZImageTransformer2DModel
        model = kind.from_transformer(model, whole(**named_by(whole.__init__, SIZES)))
    for parameter in model.parameters():
        parameter.normal_(0, 0.2)
    with sparsify(model, **SMALL | {"min_tokens": 64}):
        first, second = calls_for(1), calls_for(2)
    found = 0
    for (q, k, problem), (other_q, other_k, _) in zip(first, second, strict=True):
        for x, other, geometry in ((q, other_q, problem.queries), (k, other_k, problem.keys)):
            text, (clip,) = (x == other).all(3)[0, 0], geometry.clips
            if "Framepack" in name:  # its earlier frames, which come first, are no text
                text[:-12] = False
            assert not text[clip.start : clip.stop].any() and clip.stop - clip.start >= 90
            found += int(text.sum())
    assert found and any(x.keys.video_tokens < x.keys.tokens for *_, x in first[-2:])


class Joint(nn.Module):
    def forward(self, x, context):
        x = split(torch.cat([context, x], 1))
        return sdpa(x, x, x)


def test_a_module_that_joins_text_keeps_it_exact_when_it_is_called_directly():
    model = nn.ModuleList([Joint()])
    dense = model[0](tokens(), tokens(20, seed=2))
    with sparsify(model, **SMALL):
        assert_close(model[0](tokens(), tokens(20, seed=2))[:, :, :20], dense[:, :, :20])


@pytest.mark.parametrize(("method", "sparse_type"), [("clustered", "clustered"), ("rainfusion", "rf_v2")])
def test_a_registered_family(method, sparse_type):
    class Mine(nn.Module):
        def __init__(self):
            super().__init__()
            self.joint = Joint()

        def forward(self, video, words):
            return self.joint(video.flatten(1, 3), words)

    model, video, words = Mine(), tokens().view(2, 2, 8, 16, -1), tokens(20, seed=2)
    register_family(Mine, text="before", grid=lambda arguments: arguments["video"].shape[1:4], layers="joint")
    x, grids = split(torch.cat([words, tokens()], 1)), {"latent_shape_q": (2, 8, 16), "latent_shape_k": (2, 8, 16)}
    with sparsify(model, method=method, **SMALL):
        wanted = sparse_attention(x, x, x, sparse_type=sparse_type, sparsity=0.8, block_size=BLOCK, txt_len=20, **grids)
        assert_close(model(video, words), wanted)


def test_a_registered_family_whose_text_has_any_name():
    class Mine(nn.Module):
        def forward(self, video, words):
            return sdpa(*[split(torch.cat([video, words], 1))] * 3)[:, :, -20:]

    model, inputs = Mine(), (tokens(), tokens(20, seed=2))
    register_family(Mine, text="after")
    with sparsify(model, **SMALL):
        assert_close(model(*inputs), Mine()(*inputs))


def test_a_short_kv_cache_is_not_taken_for_text():
    class Streaming(nn.Module):
        def forward(self, x, context):
            return sdpa(split(x), *[split(torch.cat([tokens(seed=3), x], 1))] * 2)

    model = Streaming()
    with sparsify(model, **SMALL) as sparse:
        model(tokens(), tokens(8))
    assert sparse.report().layers[0].kept < 0.3


@torch.enable_grad()
def test_a_checkpoint_repeats_the_text_when_the_loss_reads_only_inner_features():
    class Block(nn.Module):
        def forward(self, x):
            return sdpa(*[split(x) / 2] * 3)

    class Model(nn.Module):
        def forward(self, x, context, run):
            self.features = run(self.block, torch.cat([context, x], 1))

    def gradient(run):
        model(x := tokens().requires_grad_(), tokens(20, seed=2), run)
        model.features.square().sum().backward()
        return x.grad

    model = Model()
    model.block = Block()
    with sparsify(model, **SMALL):
        assert_close(gradient(functools.partial(checkpoint, use_reentrant=True)), gradient(Block.__call__))


@pytest.mark.parametrize("bad", [{"model_class": Joint()}, {"text": "left"}, {"grid": (1, 2, 3)}])
def test_a_family_that_is_refused(bad):
    with pytest.raises(ParametersInvalid, match=next(iter(bad))):
        register_family(**{"model_class": Joint, "text": "before"} | bad)
