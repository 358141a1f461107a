import contextlib
import dataclasses
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import mindiesd
from mindiesd import ParametersInvalid, probe
from mindiesd.testing.attention_case import AttentionCase
from mindiesd.testing.record import to_device

from .tools import Apply, calls, compare, dump, network, sample


def test_statistics(tmp_path):
    x = torch.zeros(70_000)
    x[[0, 1, 2, 3, 69_998, 69_999]] = torch.tensor([3, math.nan, math.inf, -math.inf, math.nan, -1])
    (call,) = calls(dump(tmp_path, torch.neg, x.view(2, -1)), "aten::neg")
    summary = call["inputs"]["self"]
    assert (summary["shape"], summary["dtype"], summary["device"]) == ([2, 35_000], "float32", "cpu")
    expected = {"nan": 2, "posinf": 1, "neginf": 1, "nonfinite_at": 70_004, "min": -1, "max": 3}
    expected |= {"mean": 2 / 69_996, "rms": math.sqrt(10 / 69_996)}
    assert {key: summary["statistics"][key] for key in expected} == pytest.approx(expected)
    assert call["outputs"]["0"]["statistics"]["min"] == -3


def test_paths_steps_and_repeats(tmp_path):
    shared = torch.nn.ReLU()
    model = torch.nn.Sequential(checkpoint_wrapper(torch.nn.Sequential(shared, shared)))
    with probe.record(model, tmp_path, steps={0, 2}):
        for _ in range(3):
            model(torch.arange(2.0)).neg()
    found = [(call["step"], call["module"], call["repeat"]) for call in calls(tmp_path, "aten::relu")]
    assert found == [(0, "0.0", 0), (0, "0.0", 1), (2, "0.0", 0), (2, "0.0", 1)]
    assert [(call["step"], call["module"]) for call in calls(tmp_path, "aten::neg")] == [(0, None), (2, None)]


def test_backward_operators_belong_to_their_module(tmp_path):
    model = network()
    with probe.record(model, tmp_path):
        checkpoint(model, sample(), use_reentrant=False).sum().backward()
    (call,) = calls(tmp_path, "aten::tanh_backward")
    assert (call["module"], call["backward"], call["step"]) == ("1", True, 0)


def test_nested_arguments_and_results(tmp_path):
    Result = dataclasses.make_dataclass("Result", ["sample", "extra"])
    model, loop = Apply(lambda x, *, module: Result(x, {"pair": (None, x)})), [sample()]
    loop.append(loop)
    with probe.record(model, tmp_path, operators=False):
        model(sample(), module=loop)
    (call,) = calls(tmp_path)
    assert (list(call["inputs"]), list(call["outputs"])) == (["0", "module.0"], ["sample", "extra.pair.1"])


def test_in_place_inputs_are_read_before_the_call(tmp_path):
    dump(tmp_path, lambda x: x.add_(1), torch.zeros(3), tensors=True)
    for call in calls(tmp_path):
        saved = load_file(tmp_path / f"rank0/{call['index']}.safetensors")
        assert {key.split(".")[0]: value.tolist() for key, value in saved.items()} == {
            "inputs": [0, 0, 0],
            "outputs": [1, 1, 1],
        }
    assert [call["name"] for call in calls(tmp_path)] == ["aten::add_.Tensor", "Apply"]


def test_batch_norm_writes_its_running_statistics(tmp_path):
    (call,) = calls(dump(tmp_path, torch.nn.BatchNorm1d(1), torch.full((2, 1), 10.0)), "aten::native_batch_norm")
    assert [call[side]["running_mean"]["statistics"]["max"] for side in ("inputs", "outputs")] == pytest.approx([0, 1])


def test_tensors_of_chosen_modules(tmp_path):
    dump(tmp_path, network(), sample(), tensors="[12]")
    assert {call["module"] for call in calls(tmp_path) if call["saved"]} == {"1", "2"}


def _train():
    model = torch.nn.Sequential(network(torch.nn.Dropout()), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.Adam(model.parameters())

    def run():
        model(torch.randn(8, 16)).square().sum().backward()
        optimizer.step()
        return [*model.state_dict().values(), torch.get_rng_state()]

    return model, run


def _fused_transformer():
    model = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    return model, torch.no_grad()(lambda: [model(sample()[None])])


def _complex_inverse():
    model = Apply(torch.linalg.pinv)
    return model, lambda: [model(torch.randn(4, 4, dtype=torch.complex64))]


def _autocast(mode):
    model = Apply(lambda x: [torch.einsum("ab,cb", x, x), x @ x.T, torch.cdist(x, x), mindiesd.RMSNorm(16)(x)])
    return model, mode()(torch.autocast("cpu")(lambda: model(sample())))


def _per_sample_gradients():
    model = network()
    return model, lambda: [torch.func.vmap(torch.func.grad(lambda x: model(x).sum()))(sample())]


def _cond():
    model = Apply(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    return model, lambda: [model(sample())]


PROGRAMS = {
    "training": _train,
    "fused_transformer": _fused_transformer,
    "complex_inverse": _complex_inverse,
    "autocast": lambda: _autocast(torch.no_grad),
    "autocast_in_inference_mode": lambda: _autocast(torch.inference_mode),
    "per_sample_gradients": _per_sample_gradients,
}
if hasattr(TorchDispatchMode, "supports_higher_order_operators"):
    PROGRAMS["cond"] = _cond


@pytest.mark.parametrize("program", PROGRAMS)
def test_recording_changes_no_result(program, tmp_path):
    results = []
    for recording in (False, True):
        torch.manual_seed(0)
        model, run = PROGRAMS[program]()
        with probe.record(model, tmp_path) if recording else contextlib.nullcontext():
            results.append(run())
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert calls(tmp_path, type(model).__name__)


def test_a_compiled_model_runs_eagerly_and_compiles_afterwards(tmp_path, capsys):
    graphs = []
    compiled = torch.compile(network(), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    assert compare(dump(tmp_path / "a", compiled, sample()), dump(tmp_path / "b", network(), sample()))["agree"]
    assert "run eagerly" in capsys.readouterr().err
    assert not graphs
    compiled(sample())
    assert len(graphs) == 1


def _freed():
    tensor = torch.ones(1000)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("make", "largest"),
    [
        (lambda: torch.tensor([1, 2**40]), 2**40),
        (lambda: torch.tensor([True, False]), 1),
        (lambda: torch.tensor([1 - 2j], dtype=torch.complex128).conj(), 2),
        (lambda: torch.tensor(1e300, dtype=torch.float64), 1e140),
        (lambda: torch.tensor([math.nan]), 0),
        (lambda: torch.ones(0, 3), 0),
        (lambda: torch.ones(1).expand(3, 3), 1),
        (lambda: torch.eye(3).to(torch.float8_e4m3fn), 1),
        (lambda: torch.eye(3).to_sparse(), 1),
        (lambda: torch.eye(3).to_sparse_csr(), 1),
        (lambda: torch.sparse_coo_tensor([[0], [0]], [1.0], (10**6, 10**6)), "opaque"),
        (lambda: torch.ones(3, device="meta"), "opaque"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "opaque"),
        (_freed, "freed"),
    ],
)
def test_unusual_tensors(make, largest, tmp_path):
    for name in "ab":
        dump(tmp_path / name, lambda x: x if largest == "freed" else x.clone(), make(), tensors=True)
    summary = calls(tmp_path / "a", "Apply")[0]["outputs"]["0"]
    assert (summary["unread"] or summary["statistics"]["max"]) == largest
    report = compare(tmp_path / "a", tmp_path / "b")
    assert report["agree"]
    assert len(report["notes"]) == isinstance(largest, str)


def test_uninitialised_memory_is_read_only_once_filled(tmp_path):
    def fill_in_halves(x):
        out = torch.empty(2, 2)
        out[:, 0] = x
        out.clone().t()
        out[:, 1] = x
        unseen = torch.empty_like(x)
        unseen.numpy()[:] = 5  # as a Triton kernel would
        return out, torch.empty(3).index_fill_(0, torch.tensor([0]), 1), x.clone().resize_(9), unseen.neg(), unseen

    dump(tmp_path, fill_in_halves, torch.ones(2))
    outputs = calls(tmp_path, "Apply")[0]["outputs"].values()
    assert [each["unread"] or each["statistics"]["mean"] for each in outputs] == [1, *["uninitialised"] * 2, -5, 5]
    assert calls(tmp_path, "aten::t")[0]["outputs"]["0"]["unread"] == "uninitialised"


def test_a_kernels_workspace_is_not_read(tmp_path):
    model = torch.nn.LSTM(16, 4)
    with probe.record(model, tmp_path):
        model(sample())[0].sum().backward()
    workspaces = [call["inputs"]["workspace"] for call in calls(tmp_path) if "workspace" in call["inputs"]]
    assert [each["unread"] for each in workspaces] == ["uninitialised"] * torch.backends.mkldnn.is_available()


def test_our_operators_agree_with_the_cpu(device, tmp_path):
    def attend(arguments):
        out, lse = torch.ops.mindiesd.rainfusionattention(**arguments)
        return torch.ops.mindiesd.rms_norm(out), lse

    arguments = AttentionCase().with_tables(torch.float16)
    dump(tmp_path / "a", attend, arguments)
    dump(tmp_path / "b", attend, to_device(arguments, device))
    (call,) = calls(tmp_path / "b", "mindiesd::rms_norm")
    assert call["outputs"]["0"]["device"] == device
    assert call["outputs"]["0"]["statistics"]["rms"] == pytest.approx(1, abs=0.05)
    report = compare(tmp_path / "a", tmp_path / "b")
    assert (report["differences"], report["compared"]) == ([], 3)


def test_an_exception_passes_through_and_leaves_nothing_behind(tmp_path):
    call = torch.nn.Module.__call__
    with pytest.raises(ZeroDivisionError):
        dump(tmp_path / "a", network(lambda x: 1 / 0), sample())
    assert torch.nn.Module.__call__ is call
    report = compare(tmp_path / "a", dump(tmp_path / "b", network(), sample()))
    assert (report["agree"], report["complete"], report["compared"]) == (False, False, 3)
    assert "ZeroDivisionError" in report["notes"][0]


def test_other_threads_are_left_out_with_a_warning(tmp_path, capsys):
    model, x = network(), sample()
    with ThreadPoolExecutor() as pool, probe.record(model, tmp_path):
        assert pool.submit(model, x).result().shape == (8, 4)
    assert calls(tmp_path) == []
    assert capsys.readouterr().err.count("another thread") == 1


def test_a_dump_is_replaced_only_when_asked(tmp_path):
    before = calls(dump(tmp_path, network(), sample(), tensors=True))
    (tmp_path / "rank0/mine.safetensors").touch()
    with pytest.raises(ParametersInvalid, match="overwrite=True"):
        dump(tmp_path, torch.neg, sample())
    assert calls(tmp_path) == before
    assert len(calls(dump(tmp_path, torch.neg, sample(), overwrite=True))) == 2
    assert {path.name for path in tmp_path.glob("rank0/*")} == {"calls.jsonl", "mine.safetensors"}


@pytest.mark.parametrize(
    "wrong", [{"model": "a name"}, {"directory": None}, {"steps": 3}, {"tensors": "blocks.*"}, {"tensors": 1}], ids=str
)
def test_a_bad_argument_costs_no_dump(wrong, tmp_path):
    before = calls(dump(tmp_path, network(), sample()))
    arguments = {"model": network(), "directory": tmp_path, "overwrite": True} | wrong
    with pytest.raises(ParametersInvalid, match=f"{next(iter(wrong))} must be"), probe.record(**arguments):
        pass
    assert calls(tmp_path) == before


def test_a_second_recording_and_a_file_for_a_directory_are_refused(tmp_path):
    with probe.record(network(), tmp_path), pytest.raises(ParametersInvalid, match="another recording"):
        dump(tmp_path / "inner", torch.neg, sample())
    with pytest.raises(ParametersInvalid, match="cannot record into"):
        dump(tmp_path / "rank0/calls.jsonl", torch.neg, sample())
