"""Drawing which ranks hold which block."""

from typing import Any, Self

lazy from rich.text import Text

from shardparam.base.text import name_ranks
from shardparam.layout.boxes import as_shape
from shardparam.layout.layout import as_layout

_MOST_BLOCKS, _MOST_RANKS = 1024, 1 << 16
_COLOURS = (153, 223, 151, 218, 189, 229, 159, 181)  # pale ones of the 256-colour palette


class Picture(str):
    """Plain text, which `rich.print` shows in colour."""

    coloured: str

    def __new__(cls, plain: str, coloured: str = "") -> Self:
        picture = super().__new__(cls, plain)
        picture.coloured = coloured or plain
        return picture

    def __repr__(self) -> str:
        return str(self)

    def __rich__(self) -> Any:
        return Text.from_ansi(self.coloured, no_wrap=True, overflow="ignore")


def draw(layout: Any, shape: Any) -> Picture:
    """A picture, as text, of which ranks hold which block of a `shape` array under a `layout`.

    The last dim runs across. `rich.print` shows it in colour.
    """
    shape = as_shape(shape, "the picture")
    layout = as_layout(layout, shape, 0)
    blocks = layout.count(layout.split_axes)
    if blocks > _MOST_BLOCKS or layout.size > _MOST_RANKS:
        raise ValueError(
            f"cannot draw {blocks} blocks on {layout.size} ranks; the limits are {_MOST_BLOCKS} and {_MOST_RANKS}"
        )
    cells: dict[int, list[str]] = {}
    for rank in layout.partners(0):
        box = ", ".join(f"{side.start}:{side.stop}" for side in layout.slices(shape, rank))
        cells[layout.slice_index(rank)] = [name_ranks(layout.replicas(rank)), f"[{box}]"]
    across = layout.count(layout.axes_by_dim[-1]) if shape else 1
    width = max(len(line) for cell in cells.values() for line in cell) + 2

    def render(paint: bool) -> str:
        def rule(left: str, middle: str, right: str) -> str:
            return left + middle.join(["─" * width] * across) + right

        def cell(index: int, line: int) -> str:
            text = cells[index][line].center(width)
            colour = _COLOURS[(index % across + 3 * (index // across)) % len(_COLOURS)]
            return f"\x1b[30;48;5;{colour}m{text}\x1b[0m" if paint else text

        lines = [f"shape {shape}, dev_mat {layout.dev_mat}, tensor_map {layout.tensor_map}"]
        if layout.part:
            lines[0] += f", only at {layout.where}"
        for first in range(0, blocks, across):
            lines.append(rule(*("├┼┤" if first else "┌┬┐")))
            lines += ["│" + "│".join(cell(first + k, line) for k in range(across)) + "│" for line in (0, 1)]
        return "\n".join([*lines, rule(*"└┴┘")])

    return Picture(render(paint=False), render(paint=True))
