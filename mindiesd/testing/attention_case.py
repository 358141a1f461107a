"""Seeded inputs for the two attention operators."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .record import Arguments


@dataclass(frozen=True)
class AttentionCase:
    q_lens: tuple[int, ...] = (300,)
    kv_lens: tuple[int, ...] = (300,)
    heads: int = 2
    kv_heads: int = 2
    head_size: int = 64
    block: tuple[int, int] = (128, 128)
    layout: str = "TND"
    density: float = 0.6
    scale: float | None = None
    magnitude: float = 1.0  # of queries and keys
    fused: bool = False  # Q, K and V are views into one buffer, and the tables are transposed views
    index_dtype: torch.dtype = torch.int64
    seed: int = 0

    @property
    def runs_on_npu(self) -> bool:
        return self.head_size <= 128 and self.block[1] % 128 == 0 and 128 % (self.heads // self.kv_heads) == 0

    def _blocks(self, axis: int) -> list[int]:
        return [-(-length // self.block[axis]) for length in (self.q_lens, self.kv_lens)[axis]]

    def _operands(self, dtype: torch.dtype) -> Arguments:
        generator = torch.Generator().manual_seed(self.seed)

        def draw(lengths: tuple[int, ...], heads: int, magnitude: float) -> Tensor:
            shape = (sum(lengths), heads) if self.layout == "TND" else (len(lengths), heads, max(lengths))
            x = (torch.randn(*shape, self.head_size, generator=generator) * magnitude).to(dtype)
            if self.layout == "BNSD":
                # Padding must not reach the result, even through a zero weight.
                for sample, length in zip(x, lengths, strict=True):
                    sample[:, length:] = torch.nan
            return x

        operands = [
            draw(self.q_lens, self.heads, self.magnitude),
            draw(self.kv_lens, self.kv_heads, self.magnitude),
            draw(self.kv_lens, self.kv_heads, 1),
        ]
        if self.fused:
            token_axis = 0 if self.layout == "TND" else 2
            buffer = torch.cat(operands, dim=1).movedim(token_axis, 0).contiguous().movedim(0, token_axis)
            operands = list(buffer.split([self.heads, self.kv_heads, self.kv_heads], dim=1))
        names = dict(zip(("query", "key", "value"), operands, strict=True))
        return names | {"q_input_layout": self.layout, "kv_input_layout": self.layout, "inner_precise": 0}

    def _scale(self) -> float:
        return self.head_size**-0.5 if self.scale is None else self.scale

    def _mask(self) -> Tensor:
        shape = (len(self.q_lens), self.heads, max(self._blocks(0)), max(self._blocks(1)))
        return torch.rand(shape, generator=torch.Generator().manual_seed(self.seed + 1)) < self.density

    def with_tables(self, dtype: torch.dtype) -> Arguments:
        mask = self._mask()
        width = mask.shape[-1]
        own = mask & (torch.arange(width) < torch.tensor(self._blocks(1))[:, None, None, None])
        rows = torch.cat([sample[:, :n].transpose(0, 1) for sample, n in zip(own, self._blocks(0), strict=True)])
        ranked = torch.where(rows, torch.arange(width), width).sort().values
        tables = [table.to(self.index_dtype) for table in (ranked.masked_fill(ranked == width, -1), rows.sum(-1))]
        if self.fused:
            tables = [table.transpose(0, -1).contiguous().transpose(0, -1) for table in tables]
        return self._operands(dtype) | {
            "select_idx": tables[0],
            "select_num_idx": tables[1],
            "blockshape": list(self.block),
            "actual_seq_qlen": list(self.q_lens),
            "actual_seq_kvlen": list(self.kv_lens),
            "scale": self._scale(),
        }

    def with_mask(self, dtype: torch.dtype) -> Arguments:
        return self._operands(dtype) | {
            "block_sparse_mask": self._mask().to(torch.int8),
            "block_shape": list(self.block),
            "actual_seq_lengths": list(self.q_lens),
            "actual_seq_lengths_kv": list(self.kv_lens),
            "scale_value": self._scale(),
            "softmax_lse_flag": 1,
        }
