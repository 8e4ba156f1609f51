"""Ranks, sizes and tables for people to read."""

import itertools
from collections.abc import Iterable


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as `rank 2`, `ranks 0, 3` or `ranks 0, 2, ..., 14`."""
    listed = list(ranks)
    if len(listed) > 4 and len({b - a for a, b in itertools.pairwise(listed)}) == 1:
        return f"ranks {listed[0]}, {listed[1]}, ..., {listed[-1]}"
    noun = "rank" if len(listed) == 1 else "ranks"
    return f"{noun} {', '.join(map(str, listed))}"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def first_few(items: list[str], most: int) -> str:
    """Such as `a, b and 7 more`."""
    shown = ", ".join(items[:most])
    return f"{shown} and {len(items) - most} more" if len(items) > most else shown


def size_text(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.{0 if unit == 'B' else 1}f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"


def table(rows: list[list[str]], right: int) -> str:
    """Columns that are never cut or wrapped, the last `right` of them aligned right. Control codes are escaped."""
    rows = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows)]
    aligns = "<" * (len(widths) - right) + ">" * right
    return "\n".join("  ".join(f"{c:{a}{w}}" for c, a, w in zip(row, aligns, widths)).rstrip() for row in rows)
