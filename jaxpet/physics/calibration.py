"""From counts to Bq/mL: decay, the frame's length and the scanner's calibration factor."""

import math
from types import MappingProxyType

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxpet._checks import is_traced
from jaxpet._module import Module

HALF_LIFE_S = MappingProxyType(
    {
        "C-11": 20.36 * 60,
        "N-13": 9.967 * 60,
        "O-15": 122.2,
        "F-18": 109.74 * 60,
        "Cu-64": 12.70 * 3600,
        "Ga-68": 67.8 * 60,
        "Ge-68": 270.95 * 86400,
        "Rb-82": 75.5,
        "Zr-89": 78.42 * 3600,
    }
)
"""The half-lives of common nuclides, in seconds."""


def mean_decay(
    half_life_s: ArrayLike, duration_s: ArrayLike, start_s: ArrayLike = 0.0
) -> Float[Array, "..."]:
    """The mean activity over a frame, as a share of the activity `start_s` before the frame began."""
    _check_positive("half_life_s", half_life_s, "Give it in seconds, such as HALF_LIFE_S['F-18'].")
    _check_positive("duration_s", duration_s, "Give the frame's length in seconds.")
    rate = math.log(2) / jnp.asarray(half_life_s, float)
    return jnp.exp(-rate * start_s) * -jnp.expm1(-rate * duration_s) / (rate * duration_s)


class Calibration(Module):
    """What turns a concentration in Bq/mL into the counts of one frame.

    Args:
        factor: Counts per second that a pair of crystals of efficiency 1 records from 1 Bq/mL along 1 mm of
            its line, for this nuclide. Reconstruct a known phantom with 1, and divide its mean by the truth.
        duration_s: The frame's length.
        half_life_s: The nuclide's; `HALF_LIFE_S` lists common ones. By default nothing decays.
        start_s: From the time that the image should refer to, such as the injection, to the frame's start.
    """

    factor: ArrayLike = 1.0
    duration_s: ArrayLike = 1.0
    half_life_s: ArrayLike | None = None
    start_s: ArrayLike = 0.0

    def __check_init__(self) -> None:
        _check_positive("factor", self.factor, "Give counts per second from 1 Bq/mL along 1 mm.")
        _check_positive("duration_s", self.duration_s, "Give the frame's length in seconds.")
        if not is_traced(self.start_s) and not np.isfinite(np.asarray(self.start_s)).all():
            raise ValueError(f"`start_s` must be finite, but it is {self.start_s}.")
        remedy = "Check that `start_s` and `half_life_s` are both in seconds."
        _check_positive("counts_per_unit", self.counts_per_unit, remedy)

    @property
    def counts_per_unit(self) -> Float[Array, "..."]:
        """The frame's counts from 1 Bq/mL along 1 mm. It multiplies a model's factors."""
        steady = jnp.asarray(self.factor, float) * self.duration_s
        if self.half_life_s is None:
            return steady
        return steady * mean_decay(self.half_life_s, self.duration_s, self.start_s)


def _check_positive(name: str, value: ArrayLike, remedy: str) -> None:
    if not is_traced(value) and not ((np.asarray(value) > 0) & (np.asarray(value) < math.inf)).all():
        raise ValueError(f"`{name}` must be positive and finite, but it is {value}. {remedy}")
