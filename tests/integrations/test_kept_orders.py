"""When a layer keeps its order of tokens from one step to the next."""

import concurrent.futures
import gc
from unittest import mock

import diffusers
import pytest
import torch

from mindiesd import sparsify
from mindiesd.integrations.sparsify.orders import Branch
from mindiesd.sparse import Clustered

from .expected import SMALL, assert_close, differ
from .toys import Pipeline, Toy, tokens

pytestmark = pytest.mark.usefixtures("no_gradients")
X, OTHER = tokens(), tokens(seed=2)
NEAR = X + 0.2 * tokens(seed=3)
HALF = torch.cat([X[:1], OTHER[:1]])


@pytest.fixture
def renewals():
    """Takes a model and its calls, and returns N for each that found a new order and k for each that kept one."""

    def run(model, calls):
        found = ""
        for x, timestep in calls:
            spy.reset_mock()
            model(x, torch.tensor(timestep))
            found += "N" if spy.called else "k"
        return found

    with mock.patch.object(Clustered, "order", autospec=True, side_effect=Clustered.order) as spy:
        yield run


@pytest.mark.parametrize(
    ("calls", "wanted"),
    [
        ([(X, 9), (NEAR, 8), (X, 7), (NEAR, 6), (X, 5)], "NkkNk"),
        ([(X, 9), (OTHER, 9), (NEAR, 8), (OTHER, 8)], "NNkk"),
        ([(X, 9), (OTHER, 9), (OTHER, 8), (X, 8)], "NNNN"),
        ([(X, 9), (HALF, 8), (HALF, 7)], "NNk"),
        ([(X, 9), (X, 8), (X, 9)], "NkN"),
        ([(X, 9), (X[:1], 8)], "NN"),
    ],
    ids=["schedule", "branches", "swapped_branches", "another_sample", "next_request", "smaller_batch"],
)
def test_when_an_order_is_renewed(calls, wanted, renewals):
    model = Toy((1.0,))
    with sparsify(model, **SMALL, order_lifetime=3):
        assert renewals(model, calls) == wanted


@pytest.mark.parametrize("compiled", ["no", "whole", "blocks"])
def test_a_kept_order_is_the_one_that_was_found(compiled, renewals):
    torch.compiler.reset()
    model = Toy((1.0, 1.0))
    with sparsify(model, **SMALL):
        fresh, near = model(X), model(NEAR)
        for part in {"no": [], "whole": [model], "blocks": model.blocks}[compiled]:
            part.compile(backend="eager", fullgraph=True)
        assert renewals(model, [(X, 9), (X, 8)]) == "Nk"
        assert_close(model(X, torch.tensor(7)), fresh)
        model(X, torch.tensor(9))
        assert differ(model(NEAR, torch.tensor(8)), near)


def test_training_and_other_threads_keep_none(renewals):
    model = Toy((1.0,))
    with sparsify(model, **SMALL), concurrent.futures.ThreadPoolExecutor(1) as pool:
        with torch.enable_grad():
            assert renewals(model, [(X, 9), (X, 8)]) == "NN"
        assert renewals(model, [(X.clone().requires_grad_(), t) for t in (9, 8)]) == "NN"  # as in a checkpoint
        assert renewals(model, [(X, 9)]) + pool.submit(torch.no_grad()(renewals), model, [(X, 8)]).result() == "NN"


def test_orders_end_with_their_request():
    def alive(*_):
        counts.append(sum(type(x) is Branch for x in gc.get_objects()))

    pipeline, counts = Pipeline(diffusers.FlowMatchEulerDiscreteScheduler()), []
    gc.collect()
    with sparsify(pipeline, **SMALL, dense_steps=0):
        pipeline(2, after_step=alive)
        pipeline.transformer(X, 1000.0)
        alive()
    alive()
    assert counts == [2, 0, 1, 0]
