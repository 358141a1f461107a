"""The CUDA forms of the steps around the attention kernel. Their plain forms say what each computes."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._attention.means import Means, empty_pools
from .._attention.tables import Blocking, BlockTables, count_blocks, pieces
from .._torch import without_autocast
from ..sparse.clustered.features import token_features
from ..sparse.clustered.metric import score_metric
from ..sparse.clustered.summaries import summaries_backward, summarise_groups
from ..sparse.rainfusion import selection as plain_selection

_PAIRS_PER_PIECE = 2**18
_MOST_CHANNELS = 128  # some kernels hold a square of the head size on the chip
_library = torch.library.Library("mindiesd_internal", "IMPL")


def best_blocks(
    q_means: Tensor, k_means: Tensor, q_protected: Tensor, k_protected: Tensor, scale: float, keep: int
) -> list[Tensor]:
    """The scores take four bytes a pair, as the lists do, so a third of them exists at a time."""
    from .kernels.selection import select_best

    lists, (batch, _, q_blocks, _) = plain_selection.empty_lists(q_means, k_means), q_means.shape
    count = min(3, count_blocks(lists[0].numel(), _PAIRS_PER_PIECE))
    # A piece must be a stretch of the lists: whole samples, or rows of one.
    for samples in pieces(batch, count):
        for rows in pieces(q_blocks, count_blocks(count, batch)):
            with without_autocast():
                scores = plain_selection.block_scores(q_means[samples, :, rows], k_means[samples], scale)
            indices, counts = (table.unflatten(0, (batch, q_blocks))[samples, rows] for table in lists)
            select_best(scores, q_protected[rows], k_protected, keep, indices, counts)
            del scores
    return lists


def pool_groups(key: Tensor, value: Tensor, block: int, group: int) -> tuple[Tensor, Tensor, Tensor]:
    from .kernels import means

    pools = empty_pools(key, value, block, group)
    means.pool_groups(key, value, block, group, pools)
    return pools


def means_backward(*arguments: Any) -> list[Tensor]:
    from .kernels.means_backward import differentiate_means

    grad_out, grad_lse, out, lse, query, key, blocks, counts, *means, block, group, scale = arguments
    if not (query.numel() and key.numel()):
        return [x.new_zeros(x.shape) for x in (query, *means) if x is not None]
    kept = BlockTables(blocks, counts).mask(Blocking(query, key, (block, block)))
    with without_autocast():
        return differentiate_means(grad_out, grad_lse, out, lse, query, kept, Means(*means), block, group, scale)


def _kernel(module: str, name: str, plain: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """A step that a module of kernels has as it is. `plain` serves the heads whose squares do not fit on the chip."""

    def step(x: Tensor, *arguments: Any) -> Any:
        # Consumer GPUs lack the shared memory for the widest squares in float32, or for two of them in TF32.
        is_large = x.dtype == torch.float32 or (x.dtype == torch.float16 and plain is summaries_backward)
        if plain and x.shape[3] > (_MOST_CHANNELS // 2 if is_large else _MOST_CHANNELS):
            with without_autocast():
                return plain(x, *arguments)
        return getattr(importlib.import_module(f".kernels.{module}", __package__), name)(x, *arguments)

    return step


STEPS: dict[str, Callable[..., Any]] = {
    **{step.__name__: step for step in (best_blocks, pool_groups, means_backward)},
    **{
        name: _kernel(module, name, plain)
        for module, name, plain in (
            ("reorder", "reorder", None),
            ("reorder", "reorder_operands", None),
            ("selection", "list_blocks", None),
            ("means", "merge_and_undo", None),
            ("means", "merge_means", None),
            ("features", "score_metric", score_metric),
            ("features", "token_features", token_features),
            ("clusters", "cluster_tokens", None),
            ("summaries", "summarise_groups", summarise_groups),
            ("summaries", "summaries_backward", summaries_backward),
            ("harm", "block_harm", None),
            ("harm", "harmful_blocks", None),
        )
    },
}
for _name, _step in STEPS.items():
    _library.impl(_name, _step, "CUDA")
