"""Which steps stay dense."""

import concurrent.futures
import copy
import functools
import itertools
import threading
from types import SimpleNamespace
from unittest import mock

import diffusers
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from mindiesd import ParametersInvalid, sparsify
from mindiesd.utils import ModelExecError

from . import families
from .expected import SMALL, assert_close
from .toys import Calls, Pipeline, Toy, operands, sparse_names, tokens

pytestmark = [pytest.mark.usefixtures("no_gradients"), pytest.mark.filterwarnings("error:No attention was sparse")]


def pattern(flags):
    return "".join("S" if flag else "." for flag in flags)


def flow(**options):
    return diffusers.FlowMatchEulerDiscreteScheduler(**options)


@pytest.mark.parametrize(
    ("scheduler", "dense_steps", "wanted"),
    [
        (flow(), None, "..SSSSSSSS"),
        (flow(), 0, "SSS"),
        (flow(), 0.5, "...SSS"),
        (flow(), (1, 0.25), ".SS."),
        (flow(shift=1e4), 2, "..SS"),  # the timesteps are all equal in bfloat16
        (diffusers.MiniMaxH3Scheduler(), 1, ".SSS"),  # they rise
        (diffusers.DDIMScheduler(), (2, 1), "..SS."),  # it keeps no count
        (diffusers.HeunDiscreteScheduler(), 1, "..SSS"),  # two calls a step
    ],
    ids=lambda x: type(x).__name__ if hasattr(x, "step") else str(x),
)
def test_steps_come_from_the_scheduler(scheduler, dense_steps, wanted):
    pipeline = Pipeline(scheduler)
    steps = {"HeunDiscreteScheduler": 3, "MiniMaxH3Scheduler": 5}.get(type(scheduler).__name__, len(wanted))
    with sparsify(pipeline, **SMALL, dense_steps=dense_steps) as sparse:
        assert [pattern(pipeline(steps)) for _ in range(2)] == [wanted] * 2
    assert sparse_names(sparse) == ["transformer.blocks.0"] and len(sparse.report().layers) == 1


def test_a_cancelled_request_a_late_start_and_a_new_scheduler():
    pipeline = Pipeline(flow())
    with sparsify(pipeline, **SMALL, dense_steps=2):
        with pytest.raises(ZeroDivisionError):
            pipeline(4, after_step=lambda index: 1 / 0)
        assert pattern(pipeline(8, begin=4)) == "..SS"
        pipeline.scheduler = diffusers.DDIMScheduler()
        assert pattern(pipeline(3)) == "..S"


@pytest.mark.parametrize("scheduler", [diffusers.DDIMScheduler, flow])
@pytest.mark.parametrize("passed_on", [lambda x, t: (x,), lambda x, t: (x, 1 - t / 1000), lambda x, t: (x, t / 1000)])
def test_a_scheduler_tells_the_steps_of_a_model_that_gets_other_timesteps_or_none(passed_on, scheduler):
    pipeline = Pipeline(scheduler())
    pipeline.transformer.register_forward_pre_hook(lambda module, args: passed_on(*args))
    with sparsify(pipeline, **SMALL):
        assert pattern(pipeline(6)) == "..SSSS"


def test_another_pipeline_that_runs_between_the_steps():
    pipeline, other = Pipeline(flow()), Pipeline(flow())
    with sparsify(pipeline, **SMALL, dense_steps=(2, 1)):
        assert pattern(pipeline(5, after_step=lambda _: other(2))) == "..SS."


@pytest.mark.parametrize("threads", [2, 6])
def test_a_request_that_moves_from_thread_to_thread(threads):
    @torch.no_grad()
    def one_step(timestep):
        return loop(pipeline.transformer, pipeline.scheduler, [timestep])[0]

    pipeline, pools = Pipeline(flow()), [concurrent.futures.ThreadPoolExecutor(1) for _ in range(threads)]
    with sparsify(pipeline, **SMALL, dense_steps=(2, 1)):
        for wanted in ("..S.", "..SSS."):
            pipeline.scheduler.set_timesteps(len(wanted))
            calls = zip(itertools.cycle(pools), pipeline.scheduler.timesteps)
            assert "".join(pool.submit(one_step, timestep).result() for pool, timestep in calls) == wanted


def test_a_step_that_nothing_tells_gives_a_warning():
    pipeline = Pipeline(flow())
    with sparsify(pipeline, **SMALL), pytest.warns(UserWarning, match="dense_steps has no effect"):
        pipeline.scheduler.set_timesteps(10)
        assert pattern(is_sparse(pipeline.transformer, None) for _ in range(10)).endswith(".SS")


def loop(model, scheduler, timesteps, steps_it=True, sizes=(256,)):
    """Returns the pattern of each size. With several, the scheduler is stepped for each, as tiled samplers do."""
    found = []
    for timestep in timesteps:
        for size in sizes:
            found.append(is_sparse(model, timestep.bfloat16(), size))
            if steps_it:
                scheduler.step(tokens(1), timestep, tokens(1))
    return [pattern(found[first :: len(sizes)]) for first in range(len(sizes))]


@pytest.mark.parametrize("steps_it", [False, True])
@pytest.mark.parametrize("whose", ["the pipeline's", "a copy", "one that was set up earlier", "a bare model's"])
def test_a_hand_written_loop_that_starts_late(whose, steps_it):
    pipeline = Pipeline(flow())
    scheduler = flow() if whose in ("a copy", "a bare model's") else pipeline.scheduler
    scheduler.set_timesteps(12)
    with sparsify(pipeline.transformer if "bare" in whose else pipeline, **SMALL, dense_steps=(0.25, 1)):
        if "earlier" not in whose:
            scheduler.set_timesteps(12)
        assert loop(pipeline.transformer, scheduler, scheduler.timesteps[4:], steps_it) == ["..SSSSS."]


@pytest.mark.parametrize("steps_it", [False, True])
def test_calls_of_several_sizes_in_one_step(steps_it):
    model, scheduler = Toy((1.0,)), diffusers.DDIMScheduler()
    with sparsify(model, **SMALL, dense_steps=2):
        scheduler.set_timesteps(4)
        for _ in range(2):
            assert loop(model, scheduler, scheduler.timesteps, steps_it, (256, 128)) == ["..SS"] * 2


def test_a_bare_model_whose_timesteps_round_alike():
    pipeline = Pipeline(flow(shift=1e4))
    with sparsify(pipeline.transformer, **SMALL, dense_steps=2):
        assert pattern(pipeline(4)) == "..SS"


def test_a_pipeline_that_runs_the_blocks_itself_with_a_scheduler_of_its_own(monkeypatch):
    monkeypatch.setattr("mindiesd.integrations.sparsify.models.watcher._in_use", set())  # other tests' models

    class Scheduler:
        timesteps = torch.linspace(1000, 200, 5)

        def step(self, output, timestep, sample):
            return output

    pipeline, code = SimpleNamespace(dit=Toy((1.0,)), scheduler=Scheduler()), Scheduler.step.__code__
    with sparsify(pipeline, **SMALL):
        for _ in range(2):
            assert loop(lambda x, _: pipeline.dit.blocks[0](x), pipeline.scheduler, Scheduler.timesteps) == [".SSSS"]
    assert Scheduler.step.__code__ is code


def test_experts_under_any_names_share_one_count():
    pipeline = SimpleNamespace(early=Toy((1.0,)), later=[Toy((1.0,))], clip=Calls())
    with sparsify(pipeline, **SMALL, dense_steps=2) as sparse:
        found = [is_sparse(pipeline.early if t > 920 else pipeline.later[0], t) for t in (999, 950, 900, 800)]
        pipeline.clip(*operands())
    assert pattern(found) == "..SS" and [x.name for x in sparse.report().layers] == [
        "early.blocks.0",
        "later.0.blocks.0",
    ]


def test_experts_in_a_module_that_only_holds_them():
    experts = torch.nn.ModuleDict({"high_noise_model": Toy((1.0,)), "low_noise_model": Toy((1.0,))})
    with sparsify(experts, **SMALL, dense_steps=1):
        assert pattern(map(is_sparse, experts.values(), (999, 800))) == ".S"


def test_concurrent_requests_with_schedulers_of_their_own():
    pipeline, in_step = Pipeline(flow()), threading.Barrier(2, timeout=60)

    @torch.no_grad()
    def serve(steps):
        own = copy.copy(pipeline)
        own.scheduler = flow()
        return pattern(own(steps, after_step=lambda index: index < 2 and in_step.wait()))

    with sparsify(pipeline, **SMALL, dense_steps=0.5), concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert list(pool.map(serve, (2, 6))) == [".S", "...SSS"]


def test_dense_steps_that_cover_the_schedule_warn_once():
    pipeline = Pipeline(flow())
    sparsify(pipeline, **SMALL, dense_steps=3)
    pipeline(4)
    with pytest.warns(UserWarning, match="dense_steps") as caught:
        pipeline(3)
    pipeline(3)
    assert len(caught) == 1


def is_sparse(model, timestep, count=256):
    return not torch.equal(model(tokens(count), timestep), Toy((1.0,))(tokens(count)))


def test_a_count_does_not_carry_over_into_a_request_of_another_size():
    model = Toy((1.0,))
    with sparsify(model, **SMALL, dense_steps=1):
        calls = [(900, 256), (900, 256), (700, 256), (500, 128), (300, 128), (400, 128), (0, 128)]
        assert pattern(is_sparse(model, *call) for call in calls) == "..S.S.S"


def test_rising_timesteps_without_a_scheduler():
    model = families.CASES["minimax"].build()
    with sparsify(model, **SMALL, dense_steps=2) as sparse:
        for timestep in (0.0, 0.3, 0.6):
            model(**families.minimax_inputs(timestep))
    assert (sparse.report().layers[-1].sparse_calls, sparse.report().layers[-1].dense_calls) == (1, 2)


def test_a_loop_that_states_its_steps():
    model, found = Toy((1.0,)), []
    with sparsify(model, **SMALL, dense_steps=(0.25, 1)) as sparse:
        for index in range(4):
            with sparse.step(index, 4):
                found.append(is_sparse(model, None))
        with pytest.raises(ParametersInvalid, match="needs to know the step"):
            model(tokens())
        with pytest.raises(ParametersInvalid, match="needs the number of steps"):
            model(tokens(), 900)
        with pytest.raises(ParametersInvalid, match="total"), sparse.step(4, 4):
            pass
    assert pattern(found) == ".SS."


@pytest.mark.parametrize("compiled", [False, True])
def test_a_model_that_is_entered_by_another_method(compiled):
    def denoise(x, timestep):
        return model.blocks[0](x)

    model = Toy((1.0,))
    if compiled:
        torch.compiler.reset()
        denoise = torch.compile(denoise, backend="aot_eager", fullgraph=True)
    with sparsify(Pipeline(scheduler := flow(), model), **SMALL, dense_steps=1) as sparse:
        scheduler.set_timesteps(2)
        found = [is_sparse(denoise, None)]
        for index in (0, 1):
            with sparse.step(index):
                found.append(is_sparse(denoise, None))
    assert pattern(found) == "..S"


@torch.enable_grad()
def test_checkpointing_repeats_each_call_at_its_own_step_or_refuses():
    class Boxed(Toy):
        def forward(self, x, timestep, run):
            return SimpleNamespace(sample=run(self.blocks[0], x))

    def gradient(outer, inner, timesteps=(900, 500)):
        x = out = tokens().requires_grad_()
        with sparsify(model, **SMALL, dense_steps=1):
            for timestep in timesteps:
                out = outer(lambda x, timestep: model(x, timestep, inner).sample, out, timestep)
            out.square().sum().backward()
        return x.grad

    def plain(function, *args):
        return function(*args)

    model, again = Boxed((1.0,)), functools.partial(checkpoint, use_reentrant=True)
    assert_close(gradient(plain, again), gradient(plain, plain))
    with pytest.warns(UserWarning, match="dense_steps"):
        assert_close(gradient(again, plain, [900]), gradient(plain, plain, [900]))
    with pytest.raises(ModelExecError, match="cannot tell the step"):
        gradient(again, plain)


@pytest.mark.parametrize(
    "change", [lambda model, sparse: sparse.remove(), lambda model, _: sparsify(model, 0.3, **SMALL)]
)
@torch.enable_grad()
def test_a_change_before_the_backward_pass_of_a_checkpoint_around_the_model(change):
    def gradient(reentrant, change=lambda *_: None):
        model, x = Toy((1.0,)), tokens().requires_grad_()
        sparse = sparsify(model, **SMALL)
        loss = checkpoint(model, x, use_reentrant=reentrant).square().sum()
        change(model, sparse)
        loss.backward()
        return x.grad

    assert_close(gradient(False, change), gradient(True))
    with pytest.raises(ModelExecError, match="reentrant"):
        gradient(True, change)


@torch.enable_grad()
def test_training_has_no_steps():
    model = Toy((1.0,)).train()
    with sparsify(model, **SMALL, dense_steps=2):
        assert pattern(is_sparse(model, timestep) for timestep in (500, 900, 100)) == "SSS"
        assert is_sparse(lambda x, t: checkpoint(model, x.requires_grad_(), t, use_reentrant=True), 1000)


def test_what_the_device_refuses_fails_in_the_first_step():
    pipeline, steps = Pipeline(flow()), []
    sparsify(pipeline, **SMALL, dense_steps=20)
    with mock.patch("mindiesd.sparse.attend.MAX_BLOCKS", 2), pytest.raises(ParametersInvalid, match="key blocks"):
        pipeline(30, after_step=steps.append)
    assert not steps
