import copy
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.overrides import TorchFunctionMode

from mindiesd import CacheAgent, CacheConfig, ParametersInvalid, TimestepManager
from mindiesd.utils import ConfigError, ModelExecError


def attention_run(agent, steps=10):
    return [[agent.apply(lambda s, b: (s, b), step, b=block) for block in range(2)] for step in range(steps)]


def test_attention_cache_reuses_resets_itself_and_can_be_reset():
    agent = CacheAgent(CacheConfig("attention_cache", 2, 10, step_start=2, step_interval=3, step_end=7))
    expected = [[(step, 0), (step, 1)] for step in (0, 1, 2, 2, 2, 5, 5, 5, 8, 9)]
    assert attention_run(agent) == attention_run(agent) == expected
    attention_run(agent, steps=3)
    agent.reset()
    assert attention_run(agent) == expected


@pytest.mark.parametrize(
    "settings", [{"step_interval": 1}, {"step_start": 10}, {"step_start": 3, "step_end": 3}, {"block_start": 2}]
)
def test_settings_that_never_reuse_pass_arguments_as_given(settings):
    agent = CacheAgent(CacheConfig("dit_block_cache", 2, 10, **{"step_interval": 2} | settings))
    assert attention_run(agent) == [[(step, 0), (step, 1)] for step in range(10)]


@pytest.mark.parametrize("with_encoder", [False, True])
@pytest.mark.parametrize("blocks", [(1, 3), (2, 3), (0, 10000)], ids=str)
def test_block_cache_adds_the_stored_change(blocks, with_encoder):
    agent = CacheAgent(CacheConfig("dit_block_cache", 4, 7, 1, 2, 3, *blocks))

    def block(hidden, *encoder, amount):
        hidden += amount  # in place
        return (hidden, encoder[0] - amount) if encoder else hidden

    for step, computed_at in enumerate([0, 1, 1, 3, 4, 5, 6]):
        hidden, encoder = torch.tensor([0.5 * step]), torch.zeros(2) if with_encoder else None
        for index in range(4):
            result = agent.apply(block, hidden_states=hidden, encoder_hidden_states=encoder, amount=step * 10**index)
            hidden, encoder = result if with_encoder else (result, None)
        total = sum((computed_at if blocks[0] <= index < blocks[1] else step) * 10**index for index in range(4))
        assert hidden.item() == 0.5 * step + total
        assert not with_encoder or encoder.tolist() == [-total] * 2


@pytest.mark.parametrize(
    "change",
    [
        {"method": "lru"},
        {"blocks_count": 0},
        {"step_interval": 0},
        {"step_start": -1},
        {"step_end": 1},
        {"block_end": 5},
        {"steps_count": 2.5},
    ],
    ids=str,
)
def test_bad_configurations(change):
    settings = {"method": "dit_block_cache", "blocks_count": 4, "steps_count": 9, "step_start": 2}
    with pytest.raises(ConfigError, match=next(iter(change))):
        CacheAgent(CacheConfig(**settings | change))


@pytest.mark.parametrize(
    ("function", "keyword", "error", "message"),
    [
        (None, "hidden_states", ParametersInvalid, "must be callable"),
        (lambda x: x, "x", ParametersInvalid, "needs the keyword hidden_states"),
        (lambda x: None, "hidden_states", ModelExecError, "one or two tensors"),
        (lambda x: (x, x, x), "hidden_states", ModelExecError, "one or two tensors"),
        (lambda x: (x, x), "hidden_states", ParametersInvalid, "encoder_hidden_states"),
        (lambda x: x[:1], "hidden_states", ModelExecError, "shapes in order"),
    ],
)
def test_bad_calls(function, keyword, error, message):
    with pytest.raises(error, match=message):
        CacheAgent(CacheConfig("dit_block_cache", 1, 4, step_interval=2)).apply(function, **{keyword: torch.ones(2)})


class Holder:
    def __init__(self, x):
        self.x = x


@dataclasses.dataclass(frozen=True)
class Output:
    sample: torch.Tensor


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: x, lambda y: y),
        (lambda x: [None, {"x": (x,)}], lambda y: y.pop()["x"][0]),
        (Output, lambda y: y.sample),
        (Holder, lambda y: y.x),
        (lambda x: x.numpy(), torch.from_numpy),
    ],
)
def test_a_held_result_is_safe_from_the_caller_and_from_the_block(wrap, unwrap):
    agent, buffer = CacheAgent(CacheConfig("attention_cache", 2, 4, step_interval=4)), torch.zeros(1)
    seen = [unwrap(agent.apply(lambda n: wrap(buffer.fill_(n)), 1 + call % 2)).mul_(10).item() for call in range(8)]
    assert seen == [10, 20] * 4


def test_block_cache_takes_plain_numbers():
    agent = CacheAgent(CacheConfig("dit_block_cache", 1, 2, step_interval=2))
    steps = [agent.apply(lambda x, y: (2 * x, 3 * y), hidden_states=x, encoder_hidden_states=0.5) for x in (1, 10)]
    assert steps == [(2, 1.5), (11, 1.5)]


METHODS = pytest.mark.parametrize("method", ["attention_cache", "dit_block_cache"])


def steps_that_compute(agent, inputs, calls=None):
    """With two blocks, for one input per step. It stops after `calls`."""
    computed = set()

    def block(hidden_states, step):
        computed.add(step)
        return hidden_states + 1

    for call in range(2 * len(inputs))[:calls]:
        x = inputs[call // 2]
        out = agent.apply(block, hidden_states=x, step=call // 2)
        assert (out.shape, out.dtype, out.device) == (x.shape, x.dtype, x.device)
    return sorted(computed)


@METHODS
@pytest.mark.parametrize("calls", [2, 3, 7])
@pytest.mark.parametrize("other", [torch.ones(1), torch.ones(2).half(), torch.ones(2, device="meta")], ids=str)
def test_a_request_of_another_form_starts_a_new_run(method, calls, other):
    agent = CacheAgent(CacheConfig(method, 2, 6, step_interval=3))
    steps_that_compute(agent, [torch.ones(2)] * 6, calls)
    assert steps_that_compute(agent, [other] * 6) == steps_that_compute(agent, [torch.ones(2)] * 6) == [0, 3]


@METHODS
def test_a_run_whose_batch_changes_and_changes_back_ends_on_time(method):
    agent = CacheAgent(CacheConfig(method, 2, 6, step_interval=6))
    inputs = [torch.ones(batch) for batch in (1, 1, 2, 2, 1, 1)]
    assert steps_that_compute(agent, inputs) == steps_that_compute(agent, inputs) == [0, 2, 4]


def test_a_change_that_only_a_later_block_sees_keeps_the_blocks_in_step():
    def run(text, steps, first):
        calls = ((first + step, block) for step in range(steps) for block in range(2))
        return [agent.apply(lambda step, *_: step, step, *[torch.ones(2), text][: block + 1]) for step, block in calls]

    agent = CacheAgent(CacheConfig("attention_cache", 2, 4, step_interval=2))
    run(torch.ones(3), 2, 0)
    run(torch.ones(5), 4, 10)
    assert run(torch.ones(5), 4, 20) == [20] * 4 + [22] * 4


@METHODS
def test_a_block_that_raises_ends_its_run(method):
    agent = CacheAgent(CacheConfig(method, 2, 6, step_interval=3))
    steps_that_compute(agent, [torch.ones(2)] * 6, calls=7)
    with pytest.raises(ZeroDivisionError):
        agent.apply(lambda hidden_states: 1 / 0, hidden_states=torch.ones(2))
    assert steps_that_compute(agent, [torch.ones(2)] * 6) == [0, 3]


def noise(seed, *shape):
    return torch.randn(shape or (2, 96, 8), generator=torch.Generator().manual_seed(seed))


class Model:
    """A flow of six steps through three blocks. Its tokens share a large bias and each step's modulation."""

    def __init__(self, method, device="cpu", as_modules=True):
        self.agent, self.device = CacheAgent(CacheConfig(method, 3, 6, step_interval=3)), device
        self.blocks = [self.Block() if as_modules else self.Block.forward.__get__(self) for _ in range(3)]

    class Block(torch.nn.Module):
        def forward(self, hidden_states, prompt):
            return hidden_states + hidden_states.tanh() * prompt

    def __call__(self, seed, prompt, calls=18):
        outputs = []
        for step, block in (divmod(call, 3) for call in range(calls)):
            if block == 0:
                latents = noise(seed).lerp(noise(99), step / 6)
                x = ((latents + 10 * noise(98, 8)) * (1 + noise(step, 8).abs())).to(self.device)
            x = self.agent.apply(self.blocks[block], hidden_states=x, prompt=prompt)
            outputs.append(x.cpu())
        return torch.stack(outputs)


@METHODS
@pytest.mark.parametrize("seed", [1, 2], ids=["same_seed", "other_seed"])
@pytest.mark.parametrize("calls", [2, 3, 4, 11, 15])
def test_an_abandoned_run_leaves_no_trace(method, seed, calls, device):
    model, expected = Model(method, device), Model(method, device)(seed, 0.2)
    model(1, 0.1, calls)
    assert torch.equal(model(seed, 0.2), expected)


def test_on_the_cpu_plain_functions_may_be_left_within_a_step():
    model = Model("attention_cache", as_modules=False)
    model(1, 0.1, calls=4)
    assert torch.equal(model(2, 0.2), Model("attention_cache")(2, 0.2))


@METHODS
def test_a_run_that_goes_on_is_reused_and_waits_once_in_a_step(method, device):
    class Waits(TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += function.__name__ in ("cpu", "item", "tolist", "__bool__") and not args[0].is_cpu
            return function(*args, **(kwargs or {}))

    model, computed = Model(method, device), []
    model.blocks[1].register_forward_hook(lambda *_: computed.append(1))
    with Waits() as waits:
        model(1, 0.1)
    assert len(computed) == 2 and waits.count == (0 if device == "cpu" else 18 + 6)  # 18 are the model's own


@METHODS
def test_threads_and_copies_have_runs_of_their_own(method):
    agent = CacheAgent(CacheConfig(method, 2, 6, step_interval=3))
    steps_that_compute(agent, [torch.ones(2)])
    with ThreadPoolExecutor() as pool:
        assert pool.submit(steps_that_compute, agent, [torch.ones(2)] * 2).result() == [0]
    assert steps_that_compute(copy.deepcopy(agent), [torch.ones(2)] * 2) == [0]
    assert steps_that_compute(agent, [torch.ones(2)] * 3) == [2]


@METHODS
def test_ranks_decide_alike_whatever_their_shards_hold(method, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    agent = CacheAgent(CacheConfig(method, 2, 6, step_interval=3))
    fresh_noise = [noise(step).lerp(noise(99), step / 6) for step in range(6)]
    for shard in (fresh_noise, [torch.cat([x[:, :48], noise(98)[:, 48:]], 1) for x in fresh_noise], [noise(1)] * 6):
        assert steps_that_compute(agent, [x.clone() for x in shard]) == [0, 1, 3]
    for calls, same in ((3, 3), (12, 18)):  # after one step the count is off, but nothing is handed on
        model = Model(method)
        model(1, 0.1, calls)
        assert torch.equal(model(2, 0.2)[:same], Model(method)(2, 0.2)[:same])


@METHODS
def test_the_very_same_tensors_are_reused_and_copies_of_them_are_a_new_request(method):
    agent, x = CacheAgent(CacheConfig(method, 2, 6, step_interval=3)), noise(1)
    assert steps_that_compute(agent, [x] * 6) == [0, 3]
    assert steps_that_compute(agent, [x.clone(), x.clone()]) == [0, 1]


@pytest.mark.parametrize("passes", [2, 3, 4])
def test_guidance_passes_and_a_second_expert_share_a_run(passes):
    class Block(torch.nn.Module):
        def forward(self, x, context):
            return step

    agent = CacheAgent(CacheConfig("attention_cache", 2 * passes, 8, step_interval=2))
    experts = [[Block(), Block()] * passes for _ in range(2)]
    for step in range(8):
        x = noise(1).lerp(noise(2), step / 8)
        assert {agent.apply(block, x=x, context=noise(3)) for block in experts[step // 4]} == {step // 2 * 2}


def test_a_held_result_keeps_its_gradient():
    agent, x = CacheAgent(CacheConfig("attention_cache", 1, 2, step_interval=2)), torch.ones(2, requires_grad=True)
    assert torch.autograd.grad([agent.apply(torch.mul, x, 3) for _ in range(2)][1].sum(), x)[0].tolist() == [3, 3]


def test_timesteps_of_other_threads_and_of_earlier_runs():
    def serve(index):
        inherited = TimestepManager.get_timestep_idx()
        TimestepManager.set_timestep_idx(index)
        return inherited

    TimestepManager.set_timestep_idx_max(40)
    TimestepManager.set_timestep_idx(39)
    with ThreadPoolExecutor() as pool:
        assert pool.submit(serve, 5).result() == 39
    assert TimestepManager.get_timestep_idx() == 39
    TimestepManager.set_timestep_idx_max(8)
    assert TimestepManager.get_timestep_idx() is None
    TimestepManager.set_timestep_idx_max(None)
    assert TimestepManager.get_timestep_idx_max() is None
