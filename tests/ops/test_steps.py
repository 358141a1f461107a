"""What every internal operator must pass on every device, driven by its record."""

import pytest
import torch

from mindiesd.testing.record import Draw, find_operator, to_device
from mindiesd.testing.steps import LAUNCHES, STEPS, in_float64

from ..helpers import as_tuple, has_fp8

each_step = pytest.mark.parametrize("step", STEPS, ids=lambda step: step.name)


def on_device(arguments, device):
    return to_device(arguments, device) | ({"device": torch.device(device)} if "device" in arguments else {})


def able_device(step, device):
    """tests/layers/test_fp8_operands.py sees the other chips refuse."""
    return "cpu" if step.needs_fp8 and not has_fp8(device) else device


def check_step(step, device, dtype, call=None):
    arguments = step.make(Draw(dtype))
    given = on_device(arguments, device)
    results = (call or find_operator(f"mindiesd_internal::{step.name}"))(**given)
    results = [given[name] for name in step.writes] or as_tuple(step.read(results, given))
    for result, exact in zip(results, as_tuple(step.reference(**in_float64(arguments))), strict=True):
        tolerance = (
            max(2 * torch.finfo(step.coarsest or dtype).eps, 1e-5) * exact.abs().max().item()
            if exact.is_floating_point()
            else 0
        )
        torch.testing.assert_close(result.cpu(), exact, rtol=0, atol=tolerance, check_dtype=False)


def test_every_internal_schema_has_a_record():
    names = {name.split("::")[1] for name in torch._C._dispatch_get_all_op_names() if "mindiesd_internal::" in name}
    assert names == {*LAUNCHES, *(step.name for step in STEPS)}


@each_step
def test_matches_its_reference(step, device):
    device = able_device(step, device)
    check_step(step, device, torch.float32 if device == "cpu" else torch.float16)


@each_step
def test_opcheck(step, device):
    device = able_device(step, device)
    checks = ["test_schema", "test_faketensor"]
    if device != "npu":  # the fakes and gradients are shared
        checks += ["test_autograd_registration", "test_aot_dispatch_static"]
    arguments = on_device(step.make(Draw(torch.float16)), device)
    if any(torch.is_tensor(value) and value.dtype == torch.float8_e4m3fn for value in arguments.values()):
        checks.remove("test_schema")  # it cannot compare FP8 tensors
    for value in arguments.values():
        if step.is_differentiable and torch.is_tensor(value) and value.is_floating_point():
            value.requires_grad_()
    results = torch.library.opcheck(find_operator(f"mindiesd_internal::{step.name}"), (), arguments, test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("change", [{"bias": torch.zeros(2, 2, 9)}, {"group": 16}, {"value_means": None}])
def test_means_of_the_wrong_shape_are_refused(change):
    with pytest.raises(RuntimeError, match="invalid argument"):
        torch.ops.mindiesd_internal.attend(**STEPS[0].make(Draw(torch.float32)) | change)
