"""Expected random coincidences, from delayed events or from singles."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxpet._checks import check_nonnegative
from jaxpet.geometry import SinogramGeometry
from jaxpet.physics.calibration import mean_decay
from jaxpet.physics.normalisation import fit_crystals, pairs_per_bin, per_crystal, summed_tof

# In a short frame many crystals see no delayed event, yet their randoms are not 0. This many counts stand
# for the belief that a crystal's singles lie within about half of the mean.
_PRIOR_COUNTS = 4.0


def randoms_from_delayed(
    delayed: ArrayLike, geometry: SinogramGeometry, *, live: ArrayLike | None = None, iterations: int = 10
) -> Float[Array, "plane view radial"]:
    """Expected randoms in each bin, with far less noise than the delayed sinogram, and the same total.

    A pair's randoms are the product of its crystals' singles, so one number for each crystal is fitted.
    With time of flight the result is for one TOF bin, and broadcasts along that axis.

    Args:
        delayed: Delayed coincidences, with or without a time-of-flight axis.
        geometry: Any span and mashing, but not arc-corrected.
        live: Which `(ring, crystal)` positions count; efficiencies serve. By default `live_crystals`.
        iterations: Passes over the sinogram.
    """
    delayed = summed_tof("delayed", delayed, geometry)
    singles, scale = fit_crystals(delayed, geometry, None, live, iterations, _PRIOR_COUNTS)
    return pairs_per_bin(geometry, singles) * (scale / _tof_bins(geometry))


def randoms_from_singles(
    singles_per_s: ArrayLike,
    geometry: SinogramGeometry,
    *,
    window_ns: ArrayLike,
    duration_s: ArrayLike,
    half_life_s: ArrayLike | None = None,
) -> Float[Array, "plane view radial"]:
    """Expected randoms in each bin: `window * duration * singles[i] * singles[j]`, summed over its pairs.

    With time of flight the result is for one TOF bin, and the bins are taken to fill the window.

    Args:
        singles_per_s: Each `(ring, crystal)`'s mean rate over the frame.
        geometry: Any span and mashing, but not arc-corrected.
        window_ns: The full width of the coincidence window, often written 2 tau.
        duration_s: The frame's length.
        half_life_s: Allows for randoms that decay twice as fast as the singles. By default rates are steady.
    """
    singles = per_crystal("singles_per_s", singles_per_s, geometry)
    check_nonnegative("window_ns", window_ns, "Give the coincidence window's full width.")
    check_nonnegative("duration_s", duration_s, "Give the frame's length in seconds.")
    scale = 1e-9 * jnp.asarray(window_ns) * duration_s / _tof_bins(geometry)
    if half_life_s is not None:
        scale *= mean_decay(half_life_s / 2, duration_s) / mean_decay(half_life_s, duration_s) ** 2
    return pairs_per_bin(geometry, singles) * scale.astype(singles.dtype)


def _tof_bins(geometry: SinogramGeometry) -> int:
    return 1 if geometry.tof is None else geometry.tof.bins
