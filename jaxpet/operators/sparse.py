"""A sparse matrix laid out as weighted sums of whole rows."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jaxtyping import Array, Float, Int

from jaxpet.operators.rows import TAPS, even_parts, on_cpu, take_rows, weighted_rows


class SparseRows(eqx.Module):
    """A sparse matrix cut into slices of rows, each padded to its longest row.

    A job adds `TAPS` entries to every row of one slice; slice `s` owns jobs `first_job[s]:first_job[s + 1]`.
    Where that saves much padding, rows are sorted by length and `position` says where each one went.
    """

    column: Int[Array, "job tap row"]
    weight: Float[Array, "job tap row"]
    first_job: Int[Array, " slice_plus_1"]
    position: Int[Array, " rows"] | None
    rows: int = eqx.field(static=True)

    @classmethod
    def of(cls, matrix: Any) -> "SparseRows":
        """Convert any SciPy sparse matrix."""
        csr = scipy.sparse.csr_array(matrix)
        lengths = np.diff(csr.indptr)
        rows, jobs = len(lengths), -(-lengths // TAPS)

        def padded(jobs: np.ndarray, height: int) -> np.ndarray:
            return np.maximum(1, np.maximum.reduceat(jobs, np.arange(0, rows, height)))

        _, height = even_parts(rows, 1536 if on_cpu() else 2**18)
        order = np.arange(rows)
        is_sorted = padded(jobs, height).sum() * height > 1.4 * jobs.sum() + rows
        if is_sorted:
            order = np.argsort(-jobs, kind="stable")
            # A few very long rows must not pad a whole slice to their length.
            while padded(jobs[order], height).sum() * height > 2 * (jobs.sum() + rows) + 2**12:
                height = math.ceil(height / 2)
        position = np.argsort(order)
        first_job = np.concatenate([[0], np.cumsum(padded(jobs[order], height))])

        row_start = first_job[position // height] * TAPS * height + position % height
        slots = (
            np.repeat(row_start - csr.indptr[:-1] * np.int64(height), lengths) + np.arange(csr.nnz) * height
        )
        shape = (first_job[-1], TAPS, height)
        column, weight = np.zeros(shape, np.int32), np.zeros(shape, jax.dtypes.canonicalize_dtype(float))
        column.reshape(-1)[slots], weight.reshape(-1)[slots] = csr.indices, csr.data
        moved = position.astype(np.int32) if is_sorted else None
        return cls(*jax.device_put((column, weight, first_job.astype(np.int32), moved)), rows)

    def times(self, x: Float[Array, "column lane"]) -> Float[Array, "rows lane"]:
        def job_sum(job: Int[Array, ""]) -> Array:
            return weighted_rows(x, zip(self.column[job], self.weight[job], strict=True))

        def one_slice(previous: Array, jobs: tuple[Array, Array]) -> tuple[Array, Array]:
            # Reusing the last slice's buffer saves a pass to clear it.
            result = jax.lax.fori_loop(
                *jobs, lambda job, so_far: jnp.where(job == jobs[0], 0, so_far) + job_sum(job), previous
            )
            return result, result

        blank = jnp.zeros_like(x, shape=(self.column.shape[-1], x.shape[-1]))
        _, slices = jax.lax.scan(one_slice, blank, (self.first_job[:-1], self.first_job[1:]))
        result = slices.reshape(-1, x.shape[-1])
        return result[: self.rows] if self.position is None else take_rows(result, self.position)
