import pytest
import torch

from mindiesd import CacheAgent, CacheConfig, ParametersInvalid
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
