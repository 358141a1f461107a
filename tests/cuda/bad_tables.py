import torch

from mindiesd.testing.attention import RAINFUSION
from mindiesd.testing.attention_case import AttentionCase
from mindiesd.testing.record import to_device

from ..helpers import check_against_reference

GOOD = [([2, 1, 2, 0, 1], 5), ([0, 1, 2, -1, 2**57], 3)]
BAD = [
    ([0, 3, 2, 0, 0], 3),
    ([1, -1, 0, 0, 0], 2),
    ([2**32 + 1, 0, 0, 0, 0], 1),
    ([2**62, -(2**63), 2**31, 7, -5], 5),
    ([2, 1, 2, 0, 1], 2**32 + 1),
    ([0, 1, 2, 0, 0], -3),
]


def bad_and_clean_tables(dtype, block):
    """Arguments whose second head selects nothing, and tables in which all of that head's rows are bad."""
    arguments = AttentionCase((6 * 128 - 84,), (3 * block - 84,), head_size=64, block=(128, block)).with_tables(dtype)

    def tables(second_head):
        indices, counts = zip(*(row for i in range(6) for row in (GOOD[i % 2], second_head[i])), strict=True)
        return {"select_idx": torch.tensor(indices).view(6, 2, 5), "select_num_idx": torch.tensor(counts).view(6, 2)}

    return arguments | tables([([0] * 5, 0)] * 6), tables(BAD)


def check_bad_rows_are_nan(call, device, block=128):
    arguments, bad = bad_and_clean_tables(torch.float16, block)

    def with_bad_rows_emptied(**given):
        out, lse = call(**given | to_device(bad, device))
        assert out[:, 1].isnan().all() and lse[:, 1].isnan().all()
        out[:, 1], lse[:, 1] = 0, -torch.inf
        return out, lse

    check_against_reference(RAINFUSION, arguments, device, with_bad_rows_emptied)
