"""One record per operator: its float64 reference, sample calls, invalid calls and workload. Internal; it may change."""

from . import attention, elementwise, laser, matmul, norm, rotary
from .record import ROW_KERNELS, Record

__all__ = ["FUSED_LAYERS", "RECORDS", "Record"]

# The command line numbers them in this order, so new ones go last.
RECORDS: tuple[Record, ...] = (
    attention.RAINFUSION,
    attention.BLOCK_SPARSE,
    *rotary.RECORDS,
    *norm.RECORDS,
    *elementwise.RECORDS,
    *laser.RECORDS,
    *matmul.RECORDS,
)

FUSED_LAYERS = tuple(record for record in RECORDS if record.implementation == ROW_KERNELS)
