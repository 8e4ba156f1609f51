"""The ways in which one layer is split."""

import enum
from typing import Any, NamedTuple

from shardparam.torch.tensor_parallel.recognition import Matrix


class Style(enum.Enum):
    """Along which dim a layer is split."""

    COLUMN = "column"  # a Linear, by its outputs
    ROW = "row"  # a Linear, by its inputs
    VOCABULARY = "vocabulary"  # an embedding, by its rows


class Cut(NamedTuple):
    """How one layer is split. An embedding has the matrix of the head that could be tied to it."""

    style: Style
    matrix: Matrix
    is_paired: bool = False  # its features may stay split, on their way from a column to a row

    @property
    def dim(self) -> int:
        """The dim of the weight that is split."""
        return 1 - self.matrix.output_dim if self.style is Style.ROW else self.matrix.output_dim

    @property
    def length(self) -> int:
        """The whole length of that dim."""
        return self.matrix.inputs if self.style is Style.ROW else self.matrix.outputs

    def split_weights(self, module: Any) -> list[tuple[Any, int]]:
        """Each with its dim. A row's bias is added once, after the sum, and stays whole."""
        has_split_bias = self.style is Style.COLUMN and getattr(module, "bias", None) is not None
        return [(module.weight, self.dim), (module.bias, 0)] if has_split_bias else [(module.weight, self.dim)]
