"""Sparse matrices as weighted sums of whole rows, the form that XLA vectorises."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jaxtyping import Array, Float, Int


class SparseRows(eqx.Module):
    row: Int[Array, " entry"]
    column: Int[Array, " entry"]
    weight: Float[Array, " entry"]
    rows: int = eqx.field(static=True)

    @classmethod
    def of(cls, matrix: Any) -> "SparseRows":
        coo = scipy.sparse.coo_array(matrix)
        return cls(
            jnp.asarray(coo.row), jnp.asarray(coo.col), jnp.asarray(np.asarray(coo.data, float)), coo.shape[0]
        )

    def times(self, x: Float[Array, "column batch"]) -> Float[Array, "row batch"]:
        return jax.ops.segment_sum(self.weight[:, None] * x[self.column], self.row, self.rows)
