"""Finds the images among position ids, which are one `(image, y, x)` per token."""

from collections.abc import Sequence

from ..layout import Grid

Ids = Sequence[Sequence[float]]


def leading_grids(ids: Ids) -> list[Grid]:
    """The row-major grids that the ids begin with. They may be shifted or scaled, or repeat through rounding."""
    grids, start = [], 0
    while start < len(ids):
        width = _row_length(ids, start)
        height = _row_count(ids, start, width)
        last = ids[start + height * width - 1]
        if last[1] == ids[start][1] or last[2] == ids[start][2]:
            break
        grids.append((1, height, width))
        start += height * width
    return grids


def _row_length(ids: Ids, start: int) -> int:
    stop = start + 1
    while stop < len(ids) and ids[stop][:2] == ids[start][:2] and ids[stop][2] >= ids[stop - 1][2]:
        stop += 1
    return stop - start


def _row_count(ids: Ids, start: int, width: int) -> int:
    image, columns = ids[start][0], [x for _, _, x in ids[start : start + width]]
    stop = start + width
    while stop < len(ids) and ids[stop][1] >= ids[stop - 1][1]:
        y = ids[stop][1]
        if ids[stop : stop + width] != [[image, y, x] for x in columns]:
            break
        stop += width
    return (stop - start) // width
