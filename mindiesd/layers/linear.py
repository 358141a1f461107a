import torch
from torch import nn

from .._arguments import as_choice, as_truth
from ._checks import check_weight_size


class Linear(nn.Linear):
    """`nn.Linear`. `op_type` is only checked: its three choices are all the same ATen product here."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        op_type: str = "matmulv2",
    ) -> None:
        check_weight_size(in_features=in_features, out_features=out_features)
        super().__init__(in_features, out_features, as_truth(bias, "bias"), device, dtype)
        self.op_type = as_choice(op_type, "op_type", ("matmulv2", "batchmatmulv2", "batchmatmulv3"))
