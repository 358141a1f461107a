import torch

from mindiesd.testing.attention import RAINFUSION
from mindiesd.testing.attention_case import AttentionCase
from mindiesd.testing.record import to_device

from ..helpers import check_against_reference


def bad_and_clean_tables(dtype, block):
    """Arguments with what is left of some bad tables, and those tables."""
    arguments = AttentionCase((300,), (3 * block - 84,), block=(128, block)).with_tables(dtype)
    rows = [
        ([0, -1, 3, 2, 2**32 + 1], 5),
        ([2**62, -(2**63), 2**31, 7, -5], 5),
        ([2, 1, 2, 0, 1], 2**40),
        ([0, 1, 2, 0, 0], -3),
        ([1, 2**57, 0, 9, 9], 3),
        ([0, 1, 2, -1, -1], 3),
    ]
    valid = [[block for block in row[: max(count, 0)] if 0 <= block < 3] for row, count in rows]

    def tables(rows):
        indices, counts = zip(*rows, strict=True)
        return {"select_idx": torch.tensor(indices).view(3, 2, 5), "select_num_idx": torch.tensor(counts).view(3, 2)}

    return arguments | tables([(row + [0] * (5 - len(row)), len(row)) for row in valid]), tables(rows)


def check_bad_entries_are_skipped(call, device, block=128):
    """The kernel gets the bad tables, and the reference what is left of them."""
    arguments, bad = bad_and_clean_tables(torch.float16, block)
    check_against_reference(RAINFUSION, arguments, device, lambda **given: call(**given | to_device(bad, device)))
