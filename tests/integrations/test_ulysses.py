"""Ulysses on real gloo processes."""

import pytest
import torch

from mindiesd import ParametersInvalid
from mindiesd.integrations.distributed import ulysses_attention

from . import ulysses_cases as cases
from .ranks import Ranks
from .ulysses_cases import SPARSE, TOKENS

pytestmark = pytest.mark.xdist_group("ulysses")  # they share the processes


@pytest.fixture(scope="module")
def pools(tmp_path_factory):
    pools = {size: Ranks(size, tmp_path_factory.mktemp("ranks")) for size in (2, 4)}
    yield pools
    for pool in pools.values():
        pool.stop()


@pytest.fixture(params=[2, 4])
def ranks(request, pools):
    return pools[request.param]


def test_against_the_reference(ranks):
    ranks.run(cases.matches_the_reference)


@pytest.mark.parametrize("options", [SPARSE, {}], ids=["sparse", "dense"])
@pytest.mark.parametrize(("layout", "heads", "kv_heads"), [("BSND", 8, 4), ("BSND", 4, 1), ("BNSD", 12, 3)])
def test_against_one_process(ranks, layout, options, heads, kv_heads):
    ranks.run(cases.matches_one_process, options | {"input_layout": layout}, {"heads": heads, "kv_heads": kv_heads})


@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize("lengths", [[0, TOKENS], [1, TOKENS - 1], [100, 0, TOKENS - 100, 0]], ids=str)
def test_uneven_and_empty_shards(pools, lengths, known):
    pools[len(lengths)].run(cases.matches_one_process, SPARSE, {}, lengths, known)


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({"is_causal": True, "scale": 0.2, "head_num": 4}, {}),
        ({}, {"keys": 3}),
        (SPARSE | {"latent_shape_k": (2, 8, 10), "protect_first_frame": False}, {"keys": 165}),
        (SPARSE, {"dtype": torch.bfloat16}),
    ],
    ids=["causal", "few_keys", "other_key_grid", "bfloat16"],
)
def test_options(ranks, options, shape):
    ranks.run(cases.matches_one_process, options, shape)


@pytest.mark.parametrize("shape", [{}, {"kv_heads": 1}, {"heads": 6, "kv_heads": 3, "keys": 200}], ids=str)
def test_clustered_attention(pools, shape):
    options = {"sparse_type": "clustered", "sparsity": 0.7, "txt_len": 5, "block_size": 16}
    pools[2].run(cases.matches_one_process, options, shape)


def test_masks(ranks):
    ranks.run(cases.masks)


def test_subgroups(pools):
    pools[4].run(cases.subgroups)


def test_autocast(pools):
    pools[2].run(cases.autocast)


@pytest.mark.parametrize("known", [False, True])
def test_collectives_and_waits(pools, known):
    pools[2].run(cases.communication, known)


@pytest.mark.parametrize("name", cases.MISTAKES | cases.DISAGREEMENTS)
def test_a_mistake_on_one_rank_raises_on_all(ranks, name):
    ranks.run(cases.raises_on_every_rank, name, False)


@pytest.mark.parametrize("name", cases.MISTAKES)
def test_a_mistake_on_all_ranks(pools, name):
    pools[2].run(cases.raises_on_every_rank, name, True)


def test_mistakes_with_known_lengths(ranks):
    ranks.run(cases.mistakes_with_known_lengths)


def test_without_a_process_group():
    with pytest.raises(ParametersInvalid, match="init_process_group"):
        ulysses_attention(*cases.operands())
