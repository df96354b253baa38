"""A sparse matrix laid out as weighted sums of whole rows."""

import math
from typing import Any

import equinox as eqx
import jax
import numpy as np
import scipy.sparse
from jaxtyping import Array, Float, Int

from jaxpet._module import Module
from jaxpet.operators.frozen import Table, freeze, thaw
from jaxpet.operators.rows import TAPS, even_parts, on_cpu, take_rows, weighted_rows


class SparseRows(Module):
    """Sparse matrices of one shape, cut into slices of rows that are each padded to their longest row.

    A job adds `TAPS` entries to every row of one slice; slice `s` of matrix `m` owns the jobs
    `first_job[m, s]:first_job[m, s + 1]`. Where that saves much padding, rows are sorted by length and
    `position` says where each one went.
    """

    column: Int[Array, "job tap row"]
    weight: Table  # of the same shape
    first_job: Int[Array, "matrix slice_plus_1"]
    position: Int[Array, "matrix rows"] | None
    rows: int = eqx.field(static=True)

    @classmethod
    def of(cls, *given: Any) -> "SparseRows":
        """Convert any SciPy sparse matrices."""
        matrices = [scipy.sparse.csr_array(matrix) for matrix in given]
        jobs = np.array([-(-np.diff(matrix.indptr) // TAPS) for matrix in matrices])
        order, height = _row_order(jobs)
        position = np.broadcast_to(np.arange(jobs.shape[1]), jobs.shape) if order is None else order.argsort()
        per_slice = _slice_jobs(jobs if order is None else np.take_along_axis(jobs, order, 1), height)
        last_job = np.cumsum(per_slice).reshape(per_slice.shape)
        first_job = np.concatenate([last_job[:, :1] - per_slice[:, :1], last_job], axis=1)

        shape = (last_job.max(), TAPS, height)
        column, weight = np.zeros(shape, np.int32), np.zeros(shape, jax.dtypes.canonicalize_dtype(float))
        for matrix, first, at in zip(matrices, first_job, position, strict=True):
            row_start = (first[at // height] * TAPS - matrix.indptr[:-1]) * height + at % height
            slots = np.repeat(row_start, np.diff(matrix.indptr)) + np.arange(matrix.nnz) * height
            column.reshape(-1)[slots], weight.reshape(-1)[slots] = matrix.indices, matrix.data
        moved = None if order is None else position.astype(np.int32)
        return cls(*freeze((column, weight, first_job.astype(np.int32), moved)), rows=jobs.shape[1])

    def times(
        self,
        x: Float[Array, "column lane"],
        matrix: int | Int[Array, ""] = 0,
        onto: Float[Array, "rows lane"] | None = None,
    ) -> Float[Array, "rows lane"]:
        """The product of one of the matrices and `x`, added to `onto`."""

        def job_sum(job: Int[Array, ""]) -> Array:
            return weighted_rows(x, zip(self.column[job], thaw(self.weight[job]), strict=True))

        def one_slice(first: Array, last: Array, start: Array | None = None) -> Array:
            # Starting from the first job saves a pass to clear the sum.
            first, start = (first + 1, job_sum(first)) if start is None else (first, start)
            return jax.lax.fori_loop(first, last, lambda job, so_far: so_far + job_sum(job), start)

        bounds = self.first_job[matrix]
        if len(bounds) == 2 and self.position is None:
            return one_slice(bounds[0], bounds[1], onto)
        result = jax.lax.map(lambda jobs: one_slice(*jobs), (bounds[:-1], bounds[1:])).reshape(-1, x.shape[1])
        result = result[: self.rows] if self.position is None else take_rows(result, self.position[matrix])
        return result if onto is None else onto + result


def _row_order(jobs: Int[np.ndarray, "matrix row"]) -> tuple[Int[np.ndarray, "matrix row"] | None, int]:
    """The cheapest order of the rows (`None` for their own), and the height of a slice."""
    _, tall = even_parts(jobs.shape[1], 2**14 if on_cpu() else 2**18)
    _, height = even_parts(jobs.shape[1], 1536 if on_cpu() else 2**18)
    order = np.argsort(-jobs, kind="stable")
    ranked = np.take_along_axis(jobs, order, 1)
    # A few very long rows must not pad a whole slice to their length.
    while _slice_jobs(ranked, height).sum() * height > 2 * (jobs.sum() + jobs.size) + 2**12:
        height = math.ceil(height / 2)
    # Short slices share less among cores, and their rows must be stacked and put back in order.
    sorted_cost = 2 * _slice_jobs(ranked, height).sum() * height + 2 * jobs.size
    return (order, height) if sorted_cost < _slice_jobs(jobs, tall).sum() * tall else (None, tall)


def _slice_jobs(jobs: Int[np.ndarray, "matrix row"], height: int) -> Int[np.ndarray, "matrix slice"]:
    return np.maximum(1, np.maximum.reduceat(jobs, np.arange(0, jobs.shape[1], height), axis=1))
