import contextlib
import math
import shutil
from pathlib import Path

import pytest
import torch

from mindiesd import probe

from ..probe.tools import Apply, command, compare, dump, network, place, sample

VERSION_1 = Path(__file__).parents[1] / "probe/version1"


@pytest.fixture
def good(tmp_path):
    return dump(tmp_path / "good", network(), sample())


@pytest.fixture
def other(tmp_path):
    return tmp_path / "other"


def edit(folder, change):
    path = folder / "rank0/calls.jsonl"
    path.write_bytes(change(path.read_bytes()))
    return folder


def assert_refused(result, message):
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1


def test_equal_runs_agree_whatever_the_grad_mode(good, other):
    with torch.no_grad():
        result = command(good, dump(other, network(), sample()))
    assert result.exit_code == 0
    assert result.stdout.splitlines() == [
        "The loosest rtol was 0.0001. The largest relative RMS error that passed is 0.",
        "The runs agree: 9 calls lined up.",
    ]


def test_the_innermost_call_is_named_with_its_arguments(tmp_path):
    a, b = (dump(tmp_path / str(n), network(lambda x, n=n: x.tanh() * n), sample()) for n in (2, 3))
    result = command(a, b)
    assert result.exit_code == 1
    assert "inputs agree and outputs do not: aten::mul.Tensor (1), step 0, rank 0" in result.stdout
    assert "argument other: 2 against 3" in result.stdout
    assert place(compare(a, b, "--modules-only")["first_divergence"]) == ("1", "Apply")


def test_other_weights_are_blamed_on_their_module_and_other_inputs_on_none(good, other):
    model = network()
    model[2].bias.data[0] += 1
    assert place(compare(good, dump(other, model, sample()))["first_divergence"]) == ("2", "Linear")
    report = compare(good, dump(other, network(), sample() + 1, overwrite=True))
    assert (report["agree"], report["first_divergence"]) == (False, None)


def test_the_first_new_nan_is_not_one_that_both_have(tmp_path):
    for name, shift in (("a", 10), ("b", 0)):
        model = Apply(lambda x, shift=shift: (x.log(), (x + shift).sqrt()))
        with probe.record(model, tmp_path / name):
            model(sample().abs())
            model(sample())
    nan = compare(tmp_path / "a", tmp_path / "b")["first_new_nan"]
    assert (nan["name"], nan["step"]) == ("aten::sqrt", 1)
    assert "First new NaN: aten::sqrt" in command(tmp_path / "b", tmp_path / "a").stdout


@pytest.mark.parametrize("extra", [lambda x: x + 0, lambda x: x.double().float()], ids=["add", "casts"])
def test_an_operator_in_one_run_is_a_difference_on_the_same_device_only(extra, good, other):
    dump(other, network(lambda x: extra(x).tanh()), sample())
    for runs, name in (((good, other), "B"), ((other, good), "A")):
        assert {(each["module"], each["only_in"]) for each in compare(*runs)["differences"]} == {("1", name)}
    assert compare(good, edit(other, lambda text: text.replace(b'"cpu"', b'"npu"')))["agree"]


def test_a_fault_on_another_route_is_found_at_its_module(good, other):
    edit(dump(other, network(torch.log), sample()), lambda text: text.replace(b'"cpu"', b'"npu"'))
    report = compare(good, other)
    assert place(report["first_divergence"]) == ("1", "Apply")
    assert place(report["first_new_nan"]) == ("1", "aten::log")


def test_inference_mode_and_modules_only_line_up_with_the_rest(good, other):
    with torch.inference_mode():
        report = compare(good, dump(other, network(), sample()))
    assert report["agree"] and "inference_mode" in report["notes"][0]
    report = compare(good, dump(other, network(), sample(), operators=False, overwrite=True))
    assert (report["agree"], report["compared"]) == (True, 4)


def test_a_missing_module_or_rank_is_a_difference(good, other, monkeypatch):
    dump(other, network().append(torch.nn.Identity()), sample())
    monkeypatch.setenv("RANK", "1")
    dump(good, network(), sample())
    found = [(each["rank"], each["name"], each["only_in"]) for each in compare(good, other)["differences"]]
    assert found == [(1, "rank", "A"), (0, "Identity", "B")]


def test_what_an_overwritten_buffer_held_is_no_difference(tmp_path):
    for name, buffer in (("a", torch.zeros(8, 16)), ("b", torch.full((8, 16), math.nan))):
        dump(tmp_path / name, lambda x, buffer=buffer: buffer.copy_(x), sample())
    assert compare(tmp_path / "a", tmp_path / "b")["agree"]


def test_8_bit_weights_that_both_runs_store_do_not_loosen_the_tolerance(tmp_path):
    stored = sample().to(torch.float8_e4m3fn)
    runs = [dump(tmp_path / str(n), lambda x, n=n: x @ stored.float().T * n, sample()) for n in (1, 1.1)]
    report = compare(*runs)
    assert (report["agree"], report["rtol"]) == (False, 1e-4)


def test_masks_neither_differ_between_dtypes_nor_hide_a_fault(tmp_path):
    def run(dtype, factor):
        def masked(x):
            return (x * factor).masked_fill(torch.eye(8, 16) > 0, torch.finfo(dtype).min)

        return dump(tmp_path / f"{dtype}-{factor}", masked, sample().to(dtype))

    exact = run(torch.float32, 1)
    assert 0 < compare(exact, run(torch.float16, 1))["largest_accepted"] < 1e-3
    assert not compare(exact, run(torch.float32, -9), "--modules-only")["agree"]


@pytest.mark.parametrize(
    "write",
    [
        lambda out, rows, x: out.index_put_((rows,), x),
        lambda out, rows, x: out.index_copy_(0, rows, x),
        lambda out, rows, x: out.scatter_(0, rows[:, None].expand_as(x), x),
    ],
    ids=["index_put", "index_copy", "scatter"],
)
def test_a_buffer_that_is_filled_by_index_is_read_once_it_is_full(write, tmp_path):
    def run(rows, factor):
        def permute(x):
            return write(torch.empty_like(x), torch.arange(rows).flip(0), x[:rows] * factor)

        return dump(tmp_path / f"{rows}-{factor}", permute, sample(), operators=False)

    assert compare(run(8, 1), run(8, math.nan))["first_new_nan"]["name"] == "Apply"
    assert "uninitialised" in compare(run(7, 1), run(7, 2))["notes"][0]


def test_zeros_that_a_power_cut_left_at_the_end(good, other):
    cut = edit(dump(other, network(), sample()), lambda text: b"".join(text.splitlines(True)[:4]) + bytes(4096))
    assert (compare(good, cut)["compared"], compare(good, cut)["complete"]) == (3, False)


def test_the_tolerance_follows_the_coarsest_dtype_so_far(tmp_path):
    def run(name, dtype, factor=1.0):
        model = network(lambda x: (x.float().tanh() * factor).to(dtype)).to(dtype)
        return dump(tmp_path / name, model, sample().to(dtype))

    exact, rounded = run("exact", torch.float32), run("rounded", torch.bfloat16)
    assert compare(exact, rounded)["agree"]
    assert not compare(exact, rounded, "--rtol", 1e-4)["agree"]
    assert compare(exact, rounded, "--rtol", 0, "--atol", 0.1)["agree"]
    assert not compare(exact, run("slightly", torch.float32, 1.001))["agree"]
    assert place(compare(exact, run("wrong", torch.bfloat16, 1.2))["first_divergence"]) == ("1", "aten::mul.Tensor")


@pytest.mark.parametrize("tensors", [False, True])
@pytest.mark.parametrize(
    ("x", "change"),
    [
        (sample(), lambda x: x.flip(0)),
        (torch.arange(2.0**17).view(2, -1), lambda x: x.flip(0)),
        (torch.tensor([math.nan, 0]), lambda x: x.flip(0)),
        (torch.tensor([math.inf, 0]), torch.neg),
        (torch.tensor([1 + 1j]), torch.conj),
        (torch.arange(10**6, 10**6 + 999), lambda x: x + (x == 10**6 + 500)),
        (torch.tensor([True, False]), lambda x: ~x),
        (sample(), torch.flatten),
        (sample(), lambda x: (x, x)),
    ],
)
def test_differences_that_plain_statistics_miss(x, change, tensors, tmp_path):
    a = dump(tmp_path / "a", torch.clone, x, operators=False, tensors=tensors)
    b = dump(tmp_path / "b", change, x, operators=False, tensors=tensors)
    assert place(compare(a, b)["first_divergence"]) == ("", "Apply")


def test_whole_tensors_show_one_wrong_element_and_may_be_damaged(tmp_path):
    x = torch.linspace(-1, 1, 100_000)
    a = dump(tmp_path / "a", torch.clone, x, operators=False, tensors=True)
    b = dump(tmp_path / "b", lambda x: x + (x == x[7]) * 1e-3, x, operators=False, tensors=True)
    assert "largest error 0.001" in compare(a, b)["first_divergence"]["problems"][0]
    file = b / "rank0/0.safetensors"
    for damage in (lambda: file.write_bytes(file.read_bytes()[:-9]), file.unlink):
        damage()
        report = compare(a, b)
        assert report["agree"] and "missing or damaged" in report["notes"][0]


def test_a_dump_cut_anywhere_compares_as_far_as_it_goes(good, other):
    text = (good / "rank0/calls.jsonl").read_bytes()
    shutil.copytree(good, other)
    for end in range(len(text) // 4, len(text) - 2, len(text) // 7):
        report = compare(good, edit(other, lambda _, end=end: text[:end]))
        assert (report["agree"], report["complete"]) == (False, False)
        assert [each["kind"] for each in report["differences"]] == ["end"]
        assert report["compared"] == text[: end + 1].count(b"\n") - 1
    edit(dump(other, network(torch.sin), sample(), overwrite=True), lambda text: text[:-200])
    assert place(compare(other, good)["first_divergence"]) == ("1", "Apply")


@pytest.mark.parametrize(
    ("a", "b", "problem"),
    [
        ((3, None), (1, MemoryError), "A finished, and B was cut short (it raised MemoryError); only A got this far"),
        ((2, KeyboardInterrupt), (2, None), "A was cut short (it raised KeyboardInterrupt), and B finished"),
        ((1, MemoryError), (2, MemoryError), "only B got this far"),
        ((1, MemoryError), (1, ValueError), "it raised ValueError"),
        ((2, MemoryError), (2, MemoryError), None),
    ],
)
def test_runs_that_end_differently_differ(a, b, problem, tmp_path):
    model = network()
    for name, (steps, error) in (("a", a), ("b", b)):
        with contextlib.suppress(*filter(None, [error])), probe.record(model, tmp_path / name, operators=False):
            for _ in range(steps):
                model(sample())
            if error:
                raise error
    differences = compare(tmp_path / "a", tmp_path / "b")["differences"]
    assert [problem in each["problems"][0] for each in differences] == ([True] if problem else [])


def test_a_dump_saved_again_on_windows(good, other):
    edit(shutil.copytree(good, other), lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n") + b"\r\n")
    assert compare(good, other) == compare(good, good)


def test_version_1_still_opens_and_means_the_same(tmp_path):
    for tensors in (True, False):
        dump(tmp_path, torch.neg, torch.tensor([[1.5, math.inf], [-2, 7]]), tensors=tensors, overwrite=True)
        report = compare(VERSION_1, tmp_path, "--rtol", 1e-12)
        assert (report["agree"], report["compared"], report["notes"]) == (True, 2, [])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"version":1', b'"version":2', "line 1: its version 2 is newer"),
        (b"mindiesd-probe", b"other", "should be 'mindiesd-probe'"),
        (b'"index":1', b'"index":"../../other"', "line 3: 'call.index': should be"),
        (b'"index":1,', b"", "line 3"),
        (b'"index":1', b"\x80\x04", "line 3"),
        (b'{"index":1', b'[]\n{"index":1', "line 3: 'call': should be an object"),
        (b'"sketch":[', b'"sketch":[1,', "sketch': List should have at most 8"),
        (b'"max":7.0', b'"max":NaN', "max': should be within"),
    ],
)
def test_an_unreadable_dump_is_refused(old, new, message, other):
    edit(shutil.copytree(VERSION_1, other), lambda text: text.replace(old, new))
    assert_refused(command(VERSION_1, other), message)


def test_a_crash_before_the_first_call_is_a_difference(good, other):
    with pytest.raises(MemoryError), probe.record(network(), other):
        raise MemoryError
    (difference,) = compare(good, other)["differences"]
    assert "B was cut short (it raised MemoryError)" in difference["problems"][0]


def test_nothing_to_compare_is_not_agreement(good, other, tmp_path):
    assert_refused(command(good, other), "is not a dump")
    with probe.record(network(), other):
        pass
    assert_refused(command(other, other), "nothing to compare")
    assert_refused(command(good, edit(other, lambda _: b"")), "nothing to compare")


@pytest.mark.parametrize("value", ["-1", "nan"])
def test_a_bad_tolerance(value):
    assert command(VERSION_1, VERSION_1, "--rtol", value).exit_code == 2


def test_names_are_printed_as_they_are(tmp_path):
    for name, function in (("a", torch.sin), ("b", torch.cos)):
        model = torch.nn.Sequential()
        model.add_module("[/red]:dog:\x1b[2J\n", Apply(function))
        dump(tmp_path / name, model, sample())
    assert r"Apply ([/red]:dog:\x1b[2J\n)" in command(tmp_path / "a", tmp_path / "b").stdout
