"""What every operator must pass on every device, driven by its record."""

import inspect

import pytest
import torch

from mindiesd import ParametersInvalid
from mindiesd.testing import RECORDS
from mindiesd.testing.accuracy import assert_accurate
from mindiesd.testing.record import NPU_REFUSAL, find_operator, to_device

from ..helpers import DTYPES, ROOT, check_against_reference

SAMPLES = [pytest.param(r, sample, id=f"{r.name}-{sample.name}") for r in RECORDS for sample in r.samples]
INVALID = [pytest.param(r, invalid, id=f"{r.name}-{invalid.name}") for r in RECORDS for invalid in r.invalid]
OPERATORS = [pytest.param(r, name, id=name) for r in RECORDS for name in r.operators[: 2 if r is RECORDS[0] else 1]]


def test_every_public_schema_has_a_record():
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith(("mindie::", "mindiesd::"))}
    assert registered == {name for record in RECORDS for name in record.operators}


@pytest.mark.parametrize(("record", "sample"), SAMPLES)
def test_sample(record, sample, device):
    for dtype in DTYPES:
        arguments = sample.make(dtype)
        if record.is_refused(sample, dtype, device):
            with pytest.raises(RuntimeError, match=NPU_REFUSAL):
                find_operator(record.operators[0])(**to_device(arguments, device))
        else:
            check_against_reference(record, arguments, device)


# rain_fusion_attention fills in other defaults on purpose, and test_attention.py has those. `la` wraps mindiesd::la.
@pytest.mark.parametrize("record", [r for r in RECORDS[1:] if r.name != "la_mindie_sd"], ids=lambda record: record.name)
def test_the_wrapper_has_the_schemas_defaults_and_result(record):
    arguments, schema = record.samples[0].make(torch.float16), find_operator(record.operators[0])._schema
    parameters = inspect.signature(record.wrapper).parameters
    by_name = {argument.name: argument for argument in schema.arguments}
    for name, parameter in parameters.items():
        if name in by_name and by_name[name].has_default_value():
            default = list(parameter.default) if isinstance(parameter.default, tuple) else parameter.default
            assert default == by_name[name].default_value, name
    renamed = {"query": "x", "key": "cos", "value": "sin"} if record.name == "rope" else {}
    given = {renamed.get(name, name): value for name, value in arguments.items()}
    expected = find_operator(record.operators[-1])(**arguments)
    torch.testing.assert_close(record.wrapper(**given), expected, rtol=0, atol=0)
    first = next(iter(parameters))
    with pytest.raises(ParametersInvalid, match=f"argument '{first}'"):
        record.wrapper(**given | {first: "not a tensor"})


def test_the_table_in_the_docs_is_current():
    rows = [f"| `{r.name}` | {'yes' if len(r.operators) > 1 else ''} | {r.summary} | {r.npu} |" for r in RECORDS]
    assert "\n".join(rows) in (ROOT / "docs/operators.md").read_text(), "the table should be:\n" + "\n".join(rows)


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


@pytest.mark.parametrize("record", [r for r in RECORDS if len(r.operators) > 1], ids=lambda record: record.name)
def test_the_later_name_is_the_same_operator(record, device):
    check_against_reference(record, record.samples[0].make(torch.float16), device, find_operator(record.operators[1]))


@pytest.mark.parametrize(("record", "name"), OPERATORS)
def test_opcheck(record, name, device):
    checks = ["test_schema", "test_faketensor"]
    if device != "npu":  # torch does not implement this one there
        checks.append("test_autograd_registration")
    # This one compares outputs, and NaN equals nothing. test_compiles covers the rest.
    if not (device == "npu" and record.nan_on_npu):
        checks.append(
            "test_aot_dispatch_static" if device == "npu" else "test_aot_dispatch_dynamic"
        )  # the fakes are shared
    arguments = to_device(record.samples[0].make(torch.bfloat16), device)
    for value in arguments.values():
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            value.requires_grad_()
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
