"""One record per operator: its float64 reference, sample calls and invalid calls. Internal; it may change."""

from . import attention, elementwise, laser, matmul, norm, rotary
from .record import Record

RECORDS: tuple[Record, ...] = (
    attention.RAINFUSION,
    attention.BLOCK_SPARSE,
    *rotary.RECORDS,
    *norm.RECORDS,
    *elementwise.RECORDS,
    *laser.RECORDS,
    *matmul.RECORDS,
)

# Those that run as row programs, and so have a kernel for each instruction set and in Triton.
FUSED_LAYERS = tuple(r for r in (*rotary.RECORDS, *norm.RECORDS, *elementwise.RECORDS) if r.name != "muls_add")
