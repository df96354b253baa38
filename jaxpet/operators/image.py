"""Operators from an image to an image on the same grid."""

from typing import Any

import equinox as eqx

from jaxpet.operators.base import LinearOperator, Shape


class ImageOperator(LinearOperator):
    """A subclass sets `grid`, an `ImageGrid`, and defines `apply`."""

    grid: Any = eqx.field(static=True)

    @property
    def in_shape(self) -> Shape:
        return self.grid.shape

    @property
    def out_shape(self) -> Shape:
        return self.grid.shape
