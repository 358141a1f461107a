"""The little of ComfyUI that the node meets: a patcher, a sampler, wrappers and the attention override.

real_comfyui.py runs the node in ComfyUI itself.
"""

import copy
import functools
import itertools
from types import SimpleNamespace

import torch

HEADS, WIDTH, TEXT = 2, 32, 20


class Patcher:
    def __init__(self, diffusion_model):
        self.base = SimpleNamespace(diffusion_model=diffusion_model)
        self.model_options, self.wrappers = {"transformer_options": {}}, {}

    def clone(self):
        other = copy.copy(self)
        other.model_options = {"transformer_options": dict(self.model_options["transformer_options"])}
        other.wrappers = dict(self.wrappers)
        return other

    def add_wrapper_with_key(self, kind, key, wrapper):
        self.wrappers[kind, key] = (*self.wrappers.get((kind, key), ()), wrapper)

    def remove_wrappers_with_key(self, kind, key):
        self.wrappers.pop((kind, key), None)

    def get_model_object(self, name):
        return {"model_sampling": SimpleNamespace(percent_to_sigma=lambda share: 1 - share)}[name]

    def wrapped(self, kind, function):
        for wrapper in [x for (own, _), wrappers in self.wrappers.items() if own == kind for x in wrappers]:
            proceed = functools.partial(function)
            proceed.class_obj, function = self.base, functools.partial(wrapper, proceed)
        return function


def kernel(q, k, v, heads, mask=None, attn_precision=None, skip_reshape=False, skip_output_reshape=False, **kwargs):
    if not skip_reshape:
        q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    scores = q.double() @ k.double().mT * kwargs.get("scale", q.shape[3] ** -0.5)
    out = ((scores if mask is None else scores + mask[:, None]).softmax(3) @ v.double()).to(q.dtype)
    return out if skip_output_reshape else out.transpose(1, 2).flatten(2)


class Model:
    """Text is joined after the video if `joins`, and otherwise has cross-attention. `calls` gets what attention did."""

    def __init__(self, joins=False, **keywords):
        self.patch_size, self.joins, self.keywords, self.calls = (1, 2, 2), joins, keywords, []

    def attend(self, options, q, k, **keywords):
        override = options.get("optimized_attention_override", lambda function, *a, **k: function(*a, **k))
        out = override(kernel, q, k, k, heads=HEADS, transformer_options=options, _inside_attn_wrapper=True, **keywords)
        self.calls.append((out, kernel(q, k, k, HEADS, **keywords)))
        return out

    def __call__(self, x, sigma, concat, text, control, options, mask=None):
        tokens = x[..., ::2, ::2].flatten(2).mT
        for _ in range(3):
            if self.joins:
                joined = torch.cat([tokens, text], 1).unflatten(2, (HEADS, -1)).transpose(1, 2)
                out = self.attend(options, joined, joined * 0.3, mask=mask, skip_reshape=True, skip_output_reshape=True)
                tokens = tokens + out.transpose(1, 2).flatten(2)[:, : tokens.shape[1]]
            else:
                tokens = tokens + self.attend(options, tokens, tokens * 0.3, **self.keywords)
                tokens = tokens + self.attend(options, tokens, text)
        return tokens.mT.unflatten(2, (x.shape[2], 10, 10)).repeat_interleave(2, 3).repeat_interleave(2, 4)


@torch.inference_mode()
def sample(patcher, sigmas=(1.0, 0.8, 0.6, 0.4, 0.2, 0.0), text_tokens=TEXT, calls_per_step=1, **conditions):
    """Denoises 600 tokens, with both guidance branches in one batch. A second call in a step is at its middle."""
    generator, sigmas = torch.Generator().manual_seed(0), torch.tensor(sigmas)
    x, text = (torch.randn(size, generator=generator) for size in ((1, WIDTH, 6, 20, 20), (2, text_tokens, WIDTH)))
    model = patcher.wrapped("apply_model", patcher.base.diffusion_model)

    def euler(guider, sigmas, extras, x):
        for now, later in itertools.pairwise(sigmas):
            for sigma in (now, (now + later) / 2)[:calls_per_step]:
                options = extras["model_options"]["transformer_options"] | {"sigmas": sigma[None]}
                x = x + 0.02 * model(torch.cat([x, x]), sigma.expand(2), None, text, None, options, **conditions).mean(
                    0
                )
        return x

    guider, extras = SimpleNamespace(model_patcher=patcher), {"model_options": patcher.clone().model_options}
    return patcher.wrapped("sampler_sample", euler)(guider, sigmas, extras, x)
