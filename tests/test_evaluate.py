"""`evaluate`."""

import contextlib
import random
import types

import numpy
import pytest
import torch
from diffusers.pipelines.wan.pipeline_output import WanPipelineOutput
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from mindiesd import ParametersInvalid, evaluate, sparsify
from mindiesd.bench import memory
from mindiesd.evaluation import quality, runs

from .integrations.expected import SMALL
from .integrations.toys import Calls, Toy, operands, relative_error, tokens

MODEL, SPARSE = Toy((1.0,)), {"sparsity": 0.75, **SMALL}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def video():
    """Returns `[frames, height, width, channels]` in steps of 1/255."""
    return (MODEL(tokens(batch=1)).view(4, 16, 16, 8)[..., :3].sigmoid() * 255).round() / 255


def pil(x):
    return [Image.fromarray(frame) for frame in (x * 255).round().byte().numpy()]


FORMS = {
    "channels first": lambda x: x.permute(3, 0, 1, 2)[None] * 2 - 1,
    "frames first": lambda x: (x.permute(0, 3, 1, 2), "something else"),
    "bytes": lambda x: (x * 255).round().byte().numpy(),
    "pil": pil,
    "diffusers": lambda x: WanPipelineOutput(frames=[pil(x[:2]), pil(x[2:])]),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_figures_are_those_of_scikit_image(form):
    dense = video().double().numpy()
    with sparsify(MODEL, **SPARSE):
        sparse = video().double().numpy()
    (row,) = evaluate(MODEL, lambda: FORMS[form](video()), SPARSE).rows
    each = [peak_signal_noise_ratio(*pair, data_range=1) for pair in zip(dense, sparse, strict=True)]
    ssim = [structural_similarity(*pair, data_range=1, channel_axis=2) for pair in zip(dense, sparse, strict=True)]
    wanted = peak_signal_noise_ratio(dense, sparse, data_range=1), min(each), numpy.argmin(each), numpy.mean(ssim), 0.25
    assert (row.psnr, row.worst_psnr, row.worst_frame, row.ssim, row.kept) == pytest.approx(wanted, rel=1e-5)


def test_latents_in_a_buffer_that_the_job_reuses(device):
    model, inputs = Calls(), [x.to(device, torch.float16) for x in operands()]
    buffer = torch.empty_like(inputs[0])
    result = evaluate(model, lambda: buffer.copy_(model(*inputs)), SPARSE | {"block_size": 128})
    assert result.rows[0].error == pytest.approx(relative_error(buffer.cpu().float(), model(*inputs).cpu()), rel=0.01)
    assert result.rows[0].psnr is result.rows[0].ssim is None and "relative error" in str(result)


@pytest.mark.parametrize(("ends", "wanted"), [((-0.02, 0.9), None), ((0, 1.02), None), ((-1, -0.2), (-1, 1))])
def test_an_overshoot_is_no_wider_range(ends, wanted):
    assert quality.pixel_range(torch.linspace(*ends, 192).view(8, 8, 3)) == wanted


@pytest.mark.parametrize("channels", [1, 4])
def test_three_frames_are_not_three_channels(channels):
    frames = torch.rand(3, 8, 9, channels)
    assert torch.equal(quality.as_frames(frames, (0, 1)), frames)


def test_a_system_that_does_not_tell_its_memory(monkeypatch):
    monkeypatch.setattr(memory, "ctypes", types.SimpleNamespace(CDLL=lambda name: None))
    (row,) = evaluate(MODEL, video, SPARSE).rows
    assert row.peak_memory is None and row.kept == 0.25


def test_runs_are_seeded_alike_and_the_users_seeds_come_back(monkeypatch):
    # rich draws a number when it is first imported.
    draws, progress_bar = (random.random() for _ in range(1)), runs.progress_bar
    monkeypatch.setattr(runs, "progress_bar", lambda: (next(draws, None), progress_bar())[1])

    def draw():
        return float(torch.rand(())) + random.random() + numpy.random.rand()

    def reseed():
        return torch.manual_seed(5), random.seed(5), numpy.random.seed(5)

    _, wanted, _ = reseed(), draw(), reseed()
    with pytest.warns(UserWarning, match="No attention was sparse"):
        result = evaluate(MODEL, lambda: MODEL(tokens() * draw()))
    assert draw() == wanted and [(row.error, row.kept) for row in result.rows] == [(0, 1)] * 3


def test_a_job_that_does_not_repeat_itself_gets_no_false_figure():
    generator = torch.Generator().manual_seed(0)

    def job(noise):
        return MODEL(tokens()) + noise * torch.randn(tokens().shape, generator=generator)

    with pytest.raises(ParametersInvalid, match=r"Two dense runs differ.*Generator"):
        evaluate(MODEL, lambda: job(1), SPARSE)
    with pytest.warns(UserWarning, match="Two dense runs differ"):
        result = evaluate(MODEL, lambda: job(1e-4), SPARSE | {"sparsity": 0}, SPARSE)
    assert result.rows[0].error is None and result.rows[1].error > 1e-3 and "differ" in str(result)


def test_the_first_run_of_each_kind_is_not_timed(monkeypatch, capsys):
    clock, durations = [0.0], iter([100, 8, 100, 4, 2, 100, 1])
    monkeypatch.setattr(runs, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))

    def job():
        clock[0] += next(durations)
        return video()

    result = evaluate(MODEL, job, SPARSE, SPARSE | {"sparsity": 0.5}, SPARSE | {"block_size": 32})
    assert [(row.seconds, row.speed_up) for row in result.rows] == [(4, 2), (2, 4), (1, 8)]
    assert "Evaluating" in capsys.readouterr().err and "4.00x" in str(result).splitlines()[3]


@pytest.mark.parametrize("runs_before", [0, 2, 9])
def test_an_earlier_sparsify_is_set_aside_and_comes_back_even_after_ctrl_c(runs_before):
    dense, seen = MODEL(tokens()), []

    def job():
        seen.append(MODEL(tokens()))
        if len(seen) > runs_before:
            raise KeyboardInterrupt
        return seen[-1]

    with sparsify(MODEL, 0.5, **SMALL):
        before = MODEL(tokens())
        with pytest.raises(KeyboardInterrupt) if runs_before < 9 else contextlib.nullcontext():
            evaluate(MODEL, job, SPARSE)
        assert torch.equal(seen[0], dense) and torch.equal(MODEL(tokens()), before)
    assert torch.equal(MODEL(tokens()), dense) and "forward" not in vars(MODEL)


def test_the_picture(tmp_path):
    result = evaluate(MODEL, video, SPARSE)
    images = [axes.images[0].get_array() for axes in result.plot(tmp_path / "out.png").axes if axes.images]
    dense, sparse, _, difference = images[:4]
    assert numpy.array_equal(dense, video()[0]) and numpy.array_equal(difference, abs(sparse - dense).max(2))
    assert difference.any() and Image.open(tmp_path / "out.png").format == "PNG"


@pytest.mark.parametrize(
    ("job", "settings", "message"),
    [
        (None, [], "job must be a function"),
        (lambda: 1 / 0, [0.8], "must be a dict"),
        (lambda: 1 / 0, [{}, {"sparsety": 0.8}], "got 'sparsety'"),
        (lambda: 1 / 0, [{}, {"sparsity": 80}], "sparsity"),
        (lambda: None, [], "must return a tensor.*got None"),
        (lambda: torch.ones(2) / 0, [], "finite"),
        (lambda: [torch.ones(2), torch.ones(3)], [], "one size"),
    ],
)
def test_bad_arguments_are_refused_early(job, settings, message):
    with pytest.raises(ParametersInvalid, match=message):
        evaluate(MODEL, job, *settings)
