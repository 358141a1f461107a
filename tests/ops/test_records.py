"""What every operator must pass on every device, driven by its record."""

import pytest
import torch

from mindiesd.testing import RECORDS
from mindiesd.testing.record import assert_accurate, find_operator, to_device

from ..helpers import DTYPES, check_against_reference

SAMPLES = [pytest.param(r, sample, id=f"{r.name}-{sample.name}") for r in RECORDS for sample in r.samples]
INVALID = [pytest.param(r, invalid, id=f"{r.name}-{invalid.name}") for r in RECORDS for invalid in r.invalid]
OPERATORS = [pytest.param(r, name, id=name) for r in RECORDS for name in r.operators]


def test_every_public_schema_has_a_record():
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith(("mindie::", "mindiesd::"))}
    assert registered == {name for record in RECORDS for name in record.operators}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("record", "sample"), SAMPLES)
def test_sample(record, sample, dtype, device):
    arguments = sample.make(dtype)
    if device == "npu" and (dtype == torch.float32 or not sample.runs_on_npu):
        with pytest.raises(RuntimeError, match=r"invalid argument: .* on (the NPU|Ascend)"):
            find_operator(record.operators[0])(**to_device(arguments, device))
    else:
        check_against_reference(record, arguments, device)


@pytest.mark.parametrize(("record", "invalid"), INVALID)
def test_invalid(record, invalid, device):
    arguments = to_device(invalid.change(record.samples[0].make(torch.float16)), device)
    with pytest.raises(RuntimeError, match=invalid.message):
        find_operator(record.operators[0])(**arguments)


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.name)
def test_a_tensor_on_another_device_is_named(record, device):
    arguments = record.samples[0].make(torch.float16)
    first, *others = [name for name, value in arguments.items() if isinstance(value, torch.Tensor)]
    for name in others:
        mixed = to_device(arguments, device) | {name: arguments[name].to("meta" if device == "cpu" else "cpu")}
        with pytest.raises(RuntimeError, match=f"{name} must be on {first}'s device"):
            find_operator(record.operators[0])(**mixed)


@pytest.mark.parametrize(("record", "name"), OPERATORS)
def test_opcheck(record, name, device):
    checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
    # This one compares outputs, and NaN equals nothing. test_compiles covers the rest.
    if not (device == "npu" and record.nan_on_npu):
        checks.append("test_aot_dispatch_dynamic")
    arguments = to_device(record.samples[0].make(torch.bfloat16), device)
    assert set(torch.library.opcheck(find_operator(name), (), arguments, test_utils=checks).values()) == {"SUCCESS"}


@pytest.mark.parametrize(("record", "name"), OPERATORS)
def test_compiles(record, name, device):
    torch.compiler.reset()
    operator = find_operator(name)
    compiled = torch.compile(lambda **arguments: operator(**arguments), fullgraph=True, backend="aot_eager")
    check_against_reference(record, record.samples[0].make(torch.bfloat16), device, compiled)


@pytest.mark.parametrize("error", [0.02, torch.nan, torch.inf])
def test_the_tolerance_rejects_one_wrong_element(error):
    exact = torch.linspace(-1, 1, 100, dtype=torch.float64)
    wrong = exact.bfloat16()
    wrong[40] += error
    with pytest.raises(AssertionError, match="error against float64"):
        assert_accurate(wrong, exact, exact.bfloat16())
