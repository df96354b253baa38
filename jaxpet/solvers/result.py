"""What every solver returns."""

import enum

import equinox as eqx
from jaxtyping import Array, Float, Int, PyTree


class Status(enum.IntEnum):
    """How a run ended. Test `result.status == Status.OK`, or name it: `Status(int(result.status))`."""

    OK = 0
    """The run did what was asked."""
    INVALID_INPUT = 1
    """Traced counts, factors, background or start held negative or non-finite values. The image is 0."""
    NOT_FINITE = 2
    """The run overflowed, or the operator has negative entries. The image is 0."""
    ITERATION_LIMIT = 3
    """The iterations ran out before the stopping rule was met."""
    INFEASIBLE = 4
    """No image meets the bound of `maxent`. The image is that of maximum likelihood."""
    STALLED = 5
    """Rounding stopped the progress before the stopping rule was met. Use float64."""
    DIVERGED = 6
    """`map_estimate` overflowed, or ended far worse than it began. The image is 0."""


class Reconstruction(eqx.Module):
    """A solver's result. Pass it as `init` to resume.

    Attributes:
        image: The estimate.
        history: What was recorded after each iteration, stacked along a first axis.
        status: A `Status`, for each replicate under vmap.
        iterations: How many iterations have run, those before a resume included.
        unexplained_bins: How many bins were left out, because they hold counts that neither the image nor the
            background can explain.
    """

    image: Float[Array, "..."]
    history: PyTree[Array]
    status: Int[Array, ""]
    iterations: Int[Array, ""]
    unexplained_bins: Int[Array, ""]


class UnexplainedCountsWarning(UserWarning):
    """Some counts lie in bins where the model expects none."""
