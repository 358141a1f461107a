"""Models as a user would write them."""

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

WIDTH, HEADS, TOKENS = 32, 2, 256


def split(x):
    return x.unflatten(-1, (HEADS, -1)).transpose(1, 2)


class Mixer(nn.Module):
    """Neither its name nor its own code tells that it attends."""

    def __init__(self, sharpness=1.0):
        super().__init__()
        self.project, self.sharpness = nn.Linear(WIDTH, 3 * WIDTH), sharpness

    def forward(self, x, **options):
        return x + mix(*self.project(x).chunk(3, -1), self.sharpness, options)


def mix(q, k, v, sharpness, options):
    return scaled_dot_product_attention(split(q * sharpness), split(k), split(v), **options).transpose(1, 2).flatten(2)


class Toy(nn.Module):
    def __init__(self, sharpness=(1.0, 1.0, 1.0)):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(map(Mixer, sharpness))
        self.eval()

    def forward(self, x, timestep=None, **options):
        for block in self.blocks:
            x = block(x, **options)
        return x


class Calls(nn.Module):
    """Is one call of a function."""

    def __init__(self, function=scaled_dot_product_attention):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


class Pipeline:
    def __init__(self, scheduler, transformer=None):
        self.scheduler, self.transformer = scheduler, transformer or Toy((1.0,))
        self.text_encoder, self.vae = Toy((1.0,)), Toy((1.0,))

    def __call__(self, steps, begin=0, after_step=lambda index: None):
        """Returns whether each step was sparse, which it tells from the result."""
        self.scheduler.set_timesteps(steps)
        if begin:
            self.scheduler.set_begin_index(begin)
        x, found = self.text_encoder(tokens()), []
        for index, timestep in enumerate(self.scheduler.timesteps[begin:]):
            for _ in range(2):  # guidance
                out = self.transformer(x, timestep.bfloat16())
            found.append(not torch.equal(out, self.vae(x)))  # which has the same weights
            self.scheduler.step(out, timestep, x)
            after_step(index)
        self.vae(x)
        return found


def tokens(count=TOKENS, batch=2, seed=1):
    return torch.randn(batch, count, WIDTH, generator=torch.Generator().manual_seed(seed))


def operands(count=TOKENS, heads=HEADS):
    return torch.randn(3, 2, heads, count, 16, generator=torch.Generator().manual_seed(2)).unbind()


def relative_error(result, exact):
    return float((result - exact).norm() / exact.norm())


def sparse_names(sparse):
    return [layer.name for layer in sparse.report().layers if layer.sparse_calls]
