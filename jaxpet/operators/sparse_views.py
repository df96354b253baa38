"""Some views of a sparse matrix, at a cost that follows their own entries."""

import dataclasses
import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jaxtyping import Array, Float, Int

from jaxpet._module import Module
from jaxpet.operators.base import LinearOperator, Shape
from jaxpet.operators.frozen import Table, freeze, thaw
from jaxpet.operators.primitive import apply_kernels

_RUN = 8
_ENTRIES_AT_ONCE = 2**15


class Pages(Module):
    """A matrix's entries in runs that each lie in one row, and pages of runs that each lie in one view.

    View `v` owns pages `first[v]:first[v + 1]`, and `row` counts within the view. Padding has weight 0.
    """

    column: Int[Array, "page run entry"]
    weight: Table  # of the same shape
    row: Int[Array, "page run"]
    first: Int[Array, " view_plus_1"]

    @classmethod
    def of(cls, matrix: scipy.sparse.csr_array, views: int) -> "Pages":
        lengths = np.diff(matrix.indptr)
        runs = -(-lengths.reshape(views, -1) // _RUN)
        # About eight pages to a view keep both the padding and the search for a page's view small.
        page_runs = int(np.clip(runs.sum() // (8 * views), 1, 256))
        first = np.concatenate([[0], np.cumsum(-(-runs.sum(axis=1) // page_runs))])
        first_run = first[:-1, None] * page_runs + np.cumsum(runs, axis=1) - runs
        slots = np.repeat(first_run.ravel() * _RUN - matrix.indptr[:-1], lengths) + np.arange(lengths.sum())

        shape = (max(1, first[-1]), page_runs, _RUN)
        column, weight = np.zeros(shape, np.int32), np.zeros(shape, jax.dtypes.canonicalize_dtype(float))
        column.reshape(-1)[slots], weight.reshape(-1)[slots] = matrix.indices, matrix.data
        row = np.zeros(shape[:2], np.int32)
        row.reshape(-1)[slots // _RUN] = np.repeat(np.arange(len(lengths)) % runs.shape[1], lengths)
        return cls(*freeze((column, weight, row, first.astype(np.int32))))


class SparseViews(LinearOperator):
    """The views `views` of a matrix. They may be traced, and may repeat."""

    pages: Pages
    views: Int[Array, " view"]
    image_shape: Shape = eqx.field(static=True)
    view_shape: Shape = eqx.field(static=True)

    @property
    def in_shape(self) -> Shape:
        return self.image_shape

    @property
    def out_shape(self) -> Shape:
        return (len(self.views), *self.view_shape)

    def apply(self, x: Float[Array, "..."]) -> Float[Array, "..."]:
        kernels, tables = _Kernels(x.size, math.prod(self.view_shape)), (self.pages, self.views)
        rows = (math.prod(self.out_shape),)
        y = apply_kernels(kernels, tables, x.ravel(), rows, adjoint=False)
        return y.reshape(self.out_shape)

    def take_views(self, views: Int[Array, " view"]) -> "SparseViews":
        return dataclasses.replace(self, views=jnp.take(self.views, views, mode="clip"))


@dataclasses.dataclass(frozen=True)
class _Kernels:
    columns: int
    rows_per_view: int

    def forward(self, tables: tuple[Pages, Array], x: Float[Array, "column lane"]) -> Array:
        def add(y: Array, row: Array, column: Array, weight: Array) -> Array:
            return y.at[row].add((weight[..., None] * x[column]).sum(axis=-2))

        rows = len(tables[1]) * self.rows_per_view
        return self._over_pages(*tables, add, jnp.zeros_like(x, shape=(rows, x.shape[-1])))

    def adjoint(self, tables: tuple[Pages, Array], y: Float[Array, "row lane"]) -> Array:
        def add(x: Array, row: Array, column: Array, weight: Array) -> Array:
            return x.at[column].add(weight[..., None] * y[row][..., None, :])

        return self._over_pages(*tables, add, jnp.zeros_like(y, shape=(self.columns, y.shape[-1])))

    def _over_pages(self, pages: Pages, views: Array, add: Callable[..., Array], blank: Array) -> Array:
        """Pass the pages of these views to `add`, a block at a time: their number may be traced."""
        first, beyond = pages.first[:-1][views], pages.first[1:][views]
        ends = jnp.cumsum(beyond - first)
        typical = math.ceil(len(pages.row) * len(views) / (len(pages.first) - 1))
        size = max(1, min(typical, _ENTRIES_AT_ONCE // pages.column[0].size))

        def add_block(block: Array, total: Array) -> Array:
            place = block * size + jnp.arange(size, dtype=jnp.int32)
            view = jnp.searchsorted(ends[:-1], place, side="right") if len(views) > 1 else place * 0
            page = jnp.minimum(beyond[view] + place - ends[view], len(pages.row) - 1)
            weight = jnp.where((place < ends[-1])[:, None, None], thaw(pages.weight[page]), 0)
            return add(
                total, view[:, None] * self.rows_per_view + pages.row[page], pages.column[page], weight
            )

        return jax.lax.fori_loop(0, -(-ends[-1] // size), add_block, blank)
