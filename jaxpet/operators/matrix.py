"""A user's own system matrix."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jaxtyping import Array, Float, Int

from jaxpet._checks import as_array, is_traced, whole_number
from jaxpet.operators.base import LinearOperator, Shape
from jaxpet.operators.frozen import Table, thaw
from jaxpet.operators.primitive import apply_kernels
from jaxpet.operators.sparse import SparseRows
from jaxpet.operators.sparse_views import Pages, SparseViews

# A sparse entry costs about this much more in a subset than in the whole matrix.
_SUBSET_COST = 4


class MatrixOperator(LinearOperator):
    """A dense or SciPy sparse matrix, with a row for each bin and a column for each voxel.

    A dense matrix stays the array that you gave, so in a module that you train it is one of the weights.
    A sparse one is fixed.

    Args:
        matrix: A 2D array, which may be traced, or any SciPy sparse matrix.
        in_shape: The image's shape, flattened in C order into the columns. By default `(columns,)`.
        out_shape: Likewise for the rows. Ordered subsets split its first axis.
    """

    _matrix: Table | tuple[SparseRows, SparseRows]
    pages: Pages | None  # a sparse matrix once more, laid out for subsets
    shapes: tuple[Shape, Shape] = eqx.field(static=True)

    def __init__(
        self, matrix: Any, in_shape: Sequence[int] | None = None, out_shape: Sequence[int] | None = None
    ) -> None:
        is_sparse = scipy.sparse.issparse(matrix)
        matrix = scipy.sparse.csr_array(matrix) if is_sparse else as_array(matrix)
        if matrix.ndim != 2 or 0 in matrix.shape:
            raise ValueError(
                f"`matrix` has shape {matrix.shape}. Reshape it to (bins, voxels), "
                "and give `in_shape` and `out_shape`."
            )
        entries = matrix.data if is_sparse else matrix
        if not is_traced(entries) and not (np.isrealobj(entries) and np.isfinite(np.asarray(entries)).all()):
            raise ValueError("`matrix` has NaN, infinite or complex entries. Replace them with real numbers.")
        rows, columns = matrix.shape
        self.shapes = (
            _unflattened("in_shape", in_shape, columns),
            _unflattened("out_shape", out_shape, rows),
        )
        self._matrix = (SparseRows.of(matrix), SparseRows.of(matrix.T)) if is_sparse else matrix
        self.pages = Pages.of(matrix, self.shapes[1][0]) if is_sparse else None

    @property
    def matrix(self) -> Float[Array, "row column"] | tuple[SparseRows, SparseRows]:
        """A dense matrix's entries."""
        return self._matrix if isinstance(self._matrix, tuple) else thaw(self._matrix)

    @property
    def in_shape(self) -> Shape:
        return self.shapes[0]

    @property
    def out_shape(self) -> Shape:
        return self.shapes[1]

    def apply(self, x: Float[Array, "..."]) -> Float[Array, "..."]:
        if isinstance(matrix := self.matrix, tuple):
            y = apply_kernels(
                _SparseKernels(), matrix, x.ravel(), (math.prod(self.out_shape),), adjoint=False
            )
        else:
            y = jnp.matmul(matrix.astype(x.dtype), x.ravel(), precision=jax.lax.Precision.HIGHEST)
        return y.reshape(self.out_shape)

    def take_views(self, views: Int[Array, " view"]) -> LinearOperator:
        if isinstance(self._matrix, tuple):
            if self.pages is None or _SUBSET_COST * len(views) > self.out_shape[0]:
                return super().take_views(views)
            return SparseViews(self.pages, jnp.asarray(views), self.in_shape, self.out_shape[1:])
        columns = self._matrix.shape[1]
        rows = jax.tree.map(
            lambda entries: entries.reshape(self.out_shape[0], -1, columns)[views].reshape(-1, columns),
            self._matrix,
        )
        subset = MatrixOperator(thaw(rows), self.in_shape, (len(views), *self.out_shape[1:]))
        return eqx.tree_at(lambda operator: operator._matrix, subset, rows)


@dataclass(frozen=True)
class _SparseKernels:
    def forward(self, tables: tuple[SparseRows, SparseRows], x: Array) -> Array:
        return tables[0].times(x)

    def adjoint(self, tables: tuple[SparseRows, SparseRows], y: Array) -> Array:
        return tables[1].times(y)


def _unflattened(name: str, shape: Sequence[int] | None, size: int) -> Shape:
    if shape is None:
        return (size,)
    if np.ndim(shape) != 1 or len(shape) == 0:
        raise ValueError(f"`{name}` must be a tuple of lengths, such as ({size},), but it is {shape!r}.")
    shape = tuple(whole_number(name, length) for length in shape)
    if math.prod(shape) != size:
        raise ValueError(f"`{name}={shape}` has {math.prod(shape)} entries, but the matrix has {size} there.")
    return shape
