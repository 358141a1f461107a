"""Text stays exact in models whose grid is not known, and in those that users register."""

import inspect
from unittest import mock

import diffusers
import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa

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
        **{"img_ids": image_ids(12, 10), "txt_ids": torch.zeros(TEXT, 3), "img_shapes": [(1, 12, 10)]},
        **{"encoder_attention_mask": torch.ones(1, TEXT).bool(), "text_lens": torch.tensor([TEXT])},
    }


ROLES = torch.tensor([[3] * TEXT + [2] * 113])
PACKED = {"position_ids": torch.zeros(1, 120, 3).long(), "segment_ids": 0 * ROLES, "indicator": ROLES}
PRIOR = {"prior_token_id": torch.zeros(1, 120).long(), "prior_token_drop": torch.zeros(1).bool()}
HIDREAM = {"patch_size": 2, "caption_channels": [8, 8], "llama_layers": [0, 0], "num_routed_experts": 2}
CLASSES = {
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
def test_every_key_that_does_not_depend_on_the_image_stays_exact(name):
    def calls_for(seed):
        torch.manual_seed(0)
        offered = inputs_for(torch.randn(shape, generator=torch.Generator().manual_seed(seed))) | inputs
        with mock.patch.object(layer, "attend_sparsely", wraps=layer.attend_sparsely) as spy:
            model(**named_by(model.forward, offered))
        return [(call.args[1], call.args[4].keys) for call in spy.call_args_list]

    (shape, sizes, inputs), kind = (*CLASSES[name], {}, {})[:3], getattr(diffusers, name)
    model = kind(**named_by(kind.__init__, SIZES) | sizes).eval()
    for parameter in model.parameters():
        parameter.normal_(0, 0.2)
    with sparsify(model, **SMALL | {"min_tokens": 64}):
        first, second = calls_for(1), calls_for(2)
    texts = [(k == other).all(3)[0, 0] for (k, _), (other, _) in zip(first, second, strict=True)]
    joint = next(index for index, text in enumerate(texts) if text.any())
    (clip,) = first[joint][1].clips
    assert not texts[joint][clip.start : clip.stop].any() and clip.stop - clip.start >= 90
    assert all(geometry.video_tokens < geometry.tokens for _, geometry in first[joint:])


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


@pytest.mark.parametrize("bad", [{"model_class": Joint()}, {"text": "left"}, {"grid": (1, 2, 3)}])
def test_a_family_that_is_refused(bad):
    with pytest.raises(ParametersInvalid, match=next(iter(bad))):
        register_family(**{"model_class": Joint, "text": "before"} | bad)
