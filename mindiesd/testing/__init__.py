"""One record per operator: its float64 reference, sample calls and invalid calls. Internal; it may change."""

from . import attention
from .record import Record

RECORDS: tuple[Record, ...] = (attention.RAINFUSION, attention.BLOCK_SPARSE)
