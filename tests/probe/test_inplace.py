import pytest
import torch

from mindiesd import ParametersInvalid
from mindiesd.probe import is_inplace

aten, dist = torch.ops.aten, torch.distributed
NAMES = {
    "tensor": ("add_ copy_ __iadd__ __itruediv__ __setitem__ apply_ scatter_", "add sort scatter __int__ __add__"),
    "torch": ("relu_ _foreach_add_ native_batch_norm _fused_adam_", "relu add sort gather all_reduce"),
    "functional": ("relu_ batch_norm instance_norm", "relu layer_norm"),
    "distributed": (
        "all_reduce broadcast reduce scatter gather all_gather all_gather_into_tensor reduce_scatter_tensor "
        "all_to_all all_to_all_single recv irecv",
        "send isend barrier monitored_barrier get_rank ReduceOp add_",
    ),
    None: (
        "add_ all_reduce aten::add.out aten.mul_.Tensor c10d::allreduce_ torch.distributed.scatter Tensor.add_ F.elu_",
        "scatter aten::add aten::view torch.ops.aten.add.Tensor mindiesd::rms_norm native_batch_norm_backward",
    ),
}


@pytest.mark.parametrize("category", NAMES)
def test_names(category):
    writing, reading = (names.split() for names in NAMES[category])
    assert [name for name in writing + reading if is_inplace(name, category)] == writing


def test_operators_and_functions():
    writing = [aten.add_, aten.add.out, aten.native_batch_norm.default, torch.ops.c10d.recv_.default]
    writing += [torch.Tensor.mul_, torch.relu_, torch.nn.functional.batch_norm, dist.scatter]
    reading = [aten.add, aten.t.default, aten._native_batch_norm_legit_no_training, torch.ops.c10d.send]
    reading += [torch.Tensor.mul, torch.scatter, torch.nn.functional.gelu, dist.send]
    assert [each for each in writing + reading if is_inplace(each)] == writing


@pytest.mark.parametrize("arguments", [("ad_",), ("",), ("numpy.add_",), ("aten::add.no",), (3,), (abs,), ("add", "x")])
def test_what_is_unknown_is_refused(arguments):
    with pytest.raises(ParametersInvalid, match="must be"):
        is_inplace(*arguments)
