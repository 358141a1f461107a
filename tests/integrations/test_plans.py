"""`calibrate`, and the plan's file."""

import json
import weakref
from pathlib import Path

import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler

from mindiesd import ParametersInvalid, calibrate, sparse_attention, sparsify
from mindiesd._attention.geometry import Clip, Geometry
from mindiesd.integrations.sparsify import Plan, estimates, sampling, step
from mindiesd.integrations.sparsify.plan import LayerPlan, ModelShape
from mindiesd.integrations.sparsify.policy import Settings
from mindiesd.sparse import Clustered, Problem, RainFusion, attend_sparsely

from .expected import BLOCK, SMALL
from .toys import Calls, Pipeline, Toy, operands, relative_error, sparse_names, tokens

pytestmark = pytest.mark.usefixtures("no_gradients")
FIXTURE = Path(__file__).with_name("plan-v1.json")
SHARPNESS = (1.0, 0.5, 3.0, 300.0)  # the sharper attention is, the worse means stand in for it


@pytest.mark.parametrize(("method", "block"), [("clustered", 16), ("clustered", 48), ("rainfusion", 16)])
def test_the_estimate_is_the_kernels_error_when_it_takes_every_row(method, block, monkeypatch):
    monkeypatch.setitem(estimates.SCORES_PER_STEP, True, 1)
    (q, _, _), (_, k, v) = operands(247, heads=4), operands(247)
    geometry = Geometry(247, block, (Clip(7, 3, 8, 10),))
    request = (Clustered() if method == "clustered" else RainFusion(), Problem(geometry, geometry, 0.7, 0.3))
    exact = torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=0.3, enable_gqa=True)
    out, tables, order = attend_sparsely(q, k, v, *request)
    wanted = torch.stack([(out - exact).square().sum(), exact.square().sum(), tables.count_pairs()])
    torch.testing.assert_close(
        estimates.try_sparsities(q, k, v, *request, order, [0.1, 0.7])[1], wanted, rtol=1e-4, atol=0
    )


def few_harmed_queries(kind):
    """Among 2,048 tokens that vary smoothly, five queries are unlike the others."""
    generator = torch.Generator().manual_seed(0)
    x = torch.nn.functional.interpolate(torch.randn(3, 32, 24, generator=generator), 2048, mode="linear").mT
    (q, k, v), z = x + 0.2 * torch.randn(x.shape, generator=generator), torch.randn(2048, 1, generator=generator)
    q[:, 0], q[::500, 0] = 0, 4
    if kind == "rare keys":
        k[:, 0], k[100::700, 0], v[100::700] = 0, 30, 30 * v[100::700]
    else:
        k[:, :1], v = 10 * z, v + 3 * z
    turn = torch.linalg.qr(torch.randn(32, 32, generator=generator)).Q if kind == "a direction" else torch.eye(32)
    return [x[None, None] for x in (q @ turn, k @ turn, v)]


@pytest.mark.parametrize("kind", ["a channel", "a direction", "rare keys"])
def test_estimates_find_the_few_queries_that_carry_the_error(kind):
    model, inputs, settings = Calls(), few_harmed_queries(kind), SMALL | {"block_size": 64}
    exact = model(*(x.double() for x in inputs))
    with sparsify(model, 0.9, **settings, measure=True) as sparse:
        result = model(*inputs)
    squares, error = (result - exact).square().sum(3).flatten(), relative_error(result, exact)
    assert squares[::500].sum() > squares.sum() / 2
    assert sparse.report().layers[0].error == pytest.approx(error, rel=0.15)
    plan = calibrate(model, lambda: model(*inputs), 0.8 * error, **settings)
    with sparsify(model, plan=plan):
        assert plan.layers[0].error == pytest.approx(relative_error(model(*inputs), exact), rel=0.15, abs=1e-5)


def test_a_query_that_seeks_one_key_is_drawn(device):
    q, k, v = torch.randn(3, 1, 1, 1024, 64, generator=torch.Generator().manual_seed(0))
    q[:, :, 7::200], v[:, :, 90] = k[:, :, 90:91], 100 * v[:, :, 90]
    q = 12 * torch.nn.functional.normalize(q, dim=3)  # so that no length gives them away
    kept = torch.zeros(1, 1, 16, 16, 1, dtype=torch.bool)
    rows, _ = sampling.sample_rows(*(x.to(device) for x in (q, k, v, kept)), 64, 1 / 8, 256)
    assert set(range(7, 1024, 200)) <= set(rows.flatten().tolist())


@pytest.mark.parametrize(
    ("queries", "keys", "real", "is_sparse"),
    [
        (240, 240, 240, True),
        (512, 512, 300, True),
        (128, 128, 128, False),
        (256, 256, 128, False),
        (256, 512, 512, False),
    ],
)
@pytest.mark.filterwarnings("ignore:No attention was sparse")
def test_a_plan_serves_only_its_sizes(queries, keys, real, is_sparse):
    model, (q, k, v) = Calls(), operands(512)
    plan = calibrate(model, lambda: [model(*operands(count)) for count in (256, 320)], 5.0, **SMALL)
    with sparsify(model, plan=plan) as sparse:
        model(q[:, :, :queries], k[:, :, :keys], v[:, :, :keys], (torch.arange(keys) < real)[None])
    reason = "another size than the plan's 256 to 320 tokens: calibrate at this size"
    assert sparse.report().layers[0].reason == (None if is_sparse else reason)


def test_it_finds_the_highest_sparsity_within_the_budget():
    model, (q, k, v) = Calls(), operands(512)
    q = 2 * q
    dense, errors = model(q, k, v), {}
    for sparsity in (0.5, 0.6, 0.7):
        with sparsify(model, sparsity, **SMALL):
            errors[sparsity] = relative_error(model(q, k, v), dense)
    plan = calibrate(model, lambda: model(q, k, v), (errors[0.6] + errors[0.7]) / 2, **SMALL)
    assert plan.layers[0].sparsity == (0.6,) and plan.layers[0].error == pytest.approx(errors[0.6], rel=0.05)
    assert plan.saved == pytest.approx(0.6, abs=0.01) and "save 60%" in str(plan) and "per layer" in str(plan)


def test_a_plan_from_end_to_end(tmp_path, capsys):
    model, results, alive = Toy(SHARPNESS), [], []
    dense = model(tokens())
    model.blocks[1].project.register_forward_hook(lambda module, args, out: alive.append(weakref.ref(out)))
    plan = calibrate(model, lambda: results.append(model(tokens())), 0.1, block_size=BLOCK, min_tokens=0)
    assert len(results) == 1 and torch.equal(results[0], dense) and torch.equal(model(tokens()), dense)
    assert "Calibrating" in capsys.readouterr().err and alive[0]() is None
    plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == plan
    with sparsify(model, plan=tmp_path / "plan.json", measure=True) as sparse:
        model(tokens(seed=5))
    first, flat, middle, sharp = sparse.report().layers
    assert (first.reason, sharp.reason) == ("dense_layers", "the plan")
    assert flat.kept < middle.kept < 1 and 0 < flat.error < 0.13 and 0 < middle.error < 0.13
    assert plan.saved == pytest.approx(1 - (2 + flat.kept + middle.kept) / 4, abs=1e-3)
    (line,) = plan.plot(tmp_path / "plan.png").axes[0].lines
    assert list(line.get_xdata()) == [x.sparsity[0] or 0 for x in plan.layers] and (tmp_path / "plan.png").exists()


def test_on_each_device_with_padding(device):
    model, mask = Calls(), (torch.arange(600) < 512)[None].to(device)
    inputs = [x[:1].to(device, torch.float16) for x in operands(600)]
    plan = calibrate(model, lambda: model(*inputs, mask), 5.0, min_tokens=0, dense_layers=())
    with sparsify(model, plan=plan, measure=True) as sparse:
        result = model(*inputs, mask)
    error = relative_error(*(x[:, :, :512].float().cpu() for x in (result, model(*inputs, mask))))
    assert sparse.report().layers[0].error == pytest.approx(error, rel=0.1)
    assert plan.layers[0].error == pytest.approx(error, rel=0.1)


def test_ranges_of_steps_get_their_own_sparsity():
    model, (q, k, v) = Calls(), operands()

    def job():
        for index, sharpness in enumerate((0.01, 100, 100, 0.01, 0.01)):
            with step(index, 5):
                model(q * sharpness, k, v)

    plan = calibrate(model, job, 0.05, **SMALL, dense_steps=(0, 1))
    assert plan.layers[0].sparsity == (0.97, None, None, 0.97, 0.97)
    with sparsify(model, plan=plan) as sparse:
        job()
    (layer,) = sparse.report().layers
    assert (layer.sparse_calls, layer.reason) == (2, "the plan; dense_steps")


def test_a_pipelines_plan_keeps_its_dense_steps():
    pipeline = Pipeline(FlowMatchEulerDiscreteScheduler())
    plan = calibrate(pipeline, lambda: pipeline(2), 1.0, **SMALL)
    with sparsify(pipeline, plan=plan):
        assert pipeline(5) == [False] + [True] * 4


def test_calibration_leaves_the_model_as_it_was_even_if_the_job_fails():
    model = Toy()
    sparsify(model, **SMALL)
    before = model(tokens())
    with pytest.raises(ZeroDivisionError):
        calibrate(model, lambda: 1 / 0)
    with pytest.raises(ParametersInvalid, match=r"no attention to calibrate.*a sequence shorter than min_tokens"):
        calibrate(model, lambda: model(tokens()))
    assert torch.equal(model(tokens()), before)


@pytest.mark.parametrize("bad", [{"run": None}, {"max_error": -1}, {"max_error": float("nan")}, {"max_error": "0.1"}])
def test_bad_arguments(bad):
    with pytest.raises(ParametersInvalid, match=next(iter(bad))):
        calibrate(Toy(), **{"run": print} | bad)


def test_a_file_of_version_1():
    model = Toy(SHARPNESS)
    with sparsify(model, plan=str(FIXTURE)) as sparse, step(1, 2):
        model(tokens())
    assert sparse_names(sparse) == ["blocks.1", "blocks.2"]
    assert [layer.kept for layer in sparse.report().layers] == [1, 0.25, 0.5, 1]
    assert Plan.load(FIXTURE).settings.order_lifetime == 1  # as it was calibrated


def test_a_file_of_version_2(tmp_path):
    path, model = FIXTURE.with_name("plan-v2.json"), Toy(SHARPNESS)
    with sparsify(model, plan=path) as sparse:
        model(tokens())
    assert [layer.kept for layer in sparse.report().layers] == [1, 0.25, 1, 1]
    Plan.load(path).save(tmp_path / "plan")
    assert (tmp_path / "plan").read_text() == path.read_text()
    (tmp_path / "plan").write_text(path.read_text().replace("[512, 1024]", "[1024, 512]"))
    with pytest.raises(ParametersInvalid, match=r"sizes\.queries.*the fewest tokens and then the most"):
        Plan.load(tmp_path / "plan")


def test_an_exported_plan_serves_only_its_sizes():
    model = Toy(SHARPNESS)
    with sparsify(model, plan=FIXTURE.with_name("plan-v2.json")):
        assert torch.equal(torch.export.export(model, (tokens(),)).module()(tokens()), model(tokens()))


def test_a_plan_keeps_the_precision_and_counts_its_error(tmp_path):
    model, (q, k, v) = Calls(), operands()
    plain, rounded = (calibrate(model, lambda: model(q / 20, k, v), 1, **SMALL, precision=x) for x in ("bf16", "fp8"))
    rounded.save(tmp_path / "plan.json")
    with sparsify(model, plan=tmp_path / "plan.json"):
        result = model(q / 20, k, v)
    options = {"sparse_type": "clustered", "sparsity": 0.97, "block_size": BLOCK, "precision": "fp8"}
    assert torch.equal(result, sparse_attention(q / 20, k, v, **options))
    assert rounded.layers[0].error > max(plain.layers[0].error, relative_error(result, model(q / 20, k, v)))


def test_a_share_of_all_the_steps_stays_a_share(tmp_path):
    (tmp_path / "plan").write_text(FIXTURE.read_text().replace('"share": 0.2', '"share": 1'))
    assert repr(Plan.load(tmp_path / "plan").settings.dense_steps) == "(1.0, 0)"


def test_a_failed_save_keeps_the_earlier_file(tmp_path, monkeypatch):
    (tmp_path / "plan").write_text("earlier")
    monkeypatch.setattr("os.fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        Plan.load(FIXTURE).save(tmp_path / "plan")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_an_editor_saves_it(encoding, tmp_path):
    fields = json.loads(FIXTURE.read_text(), parse_int=float)
    (tmp_path / "plan").write_text(json.dumps(fields, indent="\t", sort_keys=True), encoding, newline="\r\n")
    assert Plan.load(tmp_path / "plan") == Plan.load(FIXTURE)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\n}", "", "not valid JSON.*line"),
        ("mindiesd plan", "other", "'format': should be 'mindiesd plan'"),
        ('"version": 1', '"version": 3', "version 3 is newer"),
        ('"layers"', '"layer"', "'layers' is missing"),
        ("[0.75]", "[75]", r"layers\[0\]\.sparsity\[0\]': should be less than or equal to 1, got 75"),
        ("[0.75]", "[NaN]", "sparsity.* got nan"),
        ("[0.75]", "[]", "sparsity.* at least 1 item"),
        ("[0.75]", '["dense"]', "should be a valid number, got 'dense'"),
        ('"share": 0.2', '"share": 0.2, "count": 3', 'either "share" or "count"'),
        ("clustered", "best", "plan: method must be one of"),
        ('"block_size": 16', '"block_size": 1.5', "'block_size': should be a valid integer"),
        ("blocks.2", "blocks.1", r"'blocks\.1' appears twice"),
        ("blocks.2", "blocks.9", r"another model: this one has no layer 'blocks\.9'"),
        ('"Toy"', '"Wan"', "another model: it was made for Wan"),
        ('"depth": 4', '"depth": 5', r"made for Toy \(5 layers of width 32\), but this is Toy \(4 layers"),
        ('"width": 32', '"width": 64', "another model"),
    ],
    ids=lambda text: text[:20],
)
def test_a_file_that_is_refused(old, new, message, tmp_path):
    (tmp_path / "plan").write_text(FIXTURE.read_text().replace(old, new, 1))
    with pytest.raises(ParametersInvalid, match=message):
        sparsify(Toy(SHARPNESS), plan=tmp_path / "plan")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"plan": "absent.json"}, "cannot read the plan absent"),
        ({"plan": FIXTURE, "sparsity": 0.5}, "either sparsity or plan"),
        ({"plan": FIXTURE, "block_size": 64}, "calibrate again"),
    ],
)
def test_keywords_that_are_refused(keywords, message):
    with pytest.raises(ParametersInvalid, match=message):
        sparsify(Toy(SHARPNESS), **keywords)


def test_a_plan_that_takes_a_holder_of_denoisers_for_one_model():
    holder = torch.nn.ModuleDict({"dit": Toy()})
    layers = (LayerPlan("dit.blocks.1", (0.5,), 0.1),)
    plan = Plan((ModelShape("", "ModuleDict", 3, 32),), Settings(min_tokens=0), 0.1, 0.1, layers)
    with sparsify(holder, plan=plan) as sparse:
        holder.dit(tokens())
    assert sparse_names(sparse) == ["dit.blocks.1"]
