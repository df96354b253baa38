"""Expected random coincidences, from delayed events or from singles.

A pair's randoms are the product of its crystals' singles, so a term keeps one number for each crystal.
"""

import math

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxpet._checks import check_nonnegative, is_traced
from jaxpet.geometry import Events, Lines, SinogramGeometry
from jaxpet.geometry.bins import has_tof
from jaxpet.geometry.sinogram import Geometry
from jaxpet.geometry.tof import MM_PER_PS
from jaxpet.physics.calibration import mean_decay
from jaxpet.physics.counts import line_counts
from jaxpet.physics.normalisation import PairSums, check_geometry, fit_crystals, per_crystal
from jaxpet.physics.terms import PerBin, Shape, Term, checked, on_views, times

# In a short frame many crystals see no delayed event, yet their randoms are not 0. This many counts stand
# for the belief that a crystal's singles lie within about half of the mean.
_PRIOR_COUNTS = 4.0
# Time-of-flight bins that exceed the coincidence window by less than this share fill it: both are rounded.
_WINDOW_ROUNDING = 0.01


def randoms_from_delayed(
    delayed: ArrayLike | Events | Lines,
    geometry: SinogramGeometry,
    *,
    live: ArrayLike | None = None,
    factors: PerBin = 1.0,
    iterations: int = 10,
) -> Float[Array, "..."]:
    """Expected randoms in each bin, with far less noise than the delayed coincidences, and the same total.

    One number for each crystal is fitted, on the pairs that the scanner can have in coincidence. With time of
    flight the result has that axis, of length 1 unless the bins reach beyond the coincidence window.

    Args:
        delayed: A sinogram or events. Without time of flight they cover the whole coincidence window.
        geometry: Any span and mashing, but not arc-corrected.
        live: Which `(ring, crystal)` positions count; efficiencies serve. By default `live_crystals`.
        factors: The normalisation. Lines where it is 0 are left out of the fit, and get no randoms.
        iterations: Passes over the sinogram.
    """
    return fitted_randoms(delayed, geometry, live=live, factors=factors, iterations=iterations).expanded()


def randoms_from_singles(
    singles_per_s: ArrayLike,
    geometry: SinogramGeometry,
    *,
    window_ns: ArrayLike | None = None,
    duration_s: ArrayLike,
    half_life_s: ArrayLike | None = None,
    factors: PerBin = 1.0,
) -> Float[Array, "..."]:
    """Expected randoms in each bin: `window * duration * singles[i] * singles[j]`, summed over its pairs.

    A time-of-flight bin gets its width's share of the window. The result then has that axis, of length 1
    unless the bins reach beyond the window.

    Args:
        singles_per_s: Each `(ring, crystal)`'s mean rate over the frame.
        geometry: Any span and mashing, but not arc-corrected.
        window_ns: The full width of the coincidence window, often written 2 tau. By default the scanner's.
        duration_s: The frame's length.
        half_life_s: Allows for randoms that decay twice as fast as the singles. By default rates are steady.
        factors: The normalisation. Lines where it is 0 get no randoms.
    """
    frame = {"window_ns": window_ns, "duration_s": duration_s, "half_life_s": half_life_s}
    return singles_randoms(singles_per_s, geometry, factors=factors, **frame).expanded()


def fitted_randoms(
    delayed: ArrayLike | Events | Lines,
    geometry: SinogramGeometry,
    *,
    live: ArrayLike | None = None,
    factors: PerBin = 1.0,
    iterations: int = 10,
) -> Term:
    """`randoms_from_delayed` as a term, which stays compact and also gives the randoms of events."""
    check_geometry(geometry)
    if isinstance(delayed, Events) and not delayed.is_prompt.all():
        delayed = delayed.delayed
    is_list = isinstance(delayed, Events | Lines)
    is_timed = geometry.tof is not None and (has_tof(delayed) if is_list else np.ndim(delayed) > 3)
    counts = line_counts("delayed", delayed, geometry if is_timed else geometry.with_tof(None))
    if is_list and len(delayed) and not np.any(counts):
        raise ValueError(
            "No delayed event falls in a bin. Check that they are this scanner's, and that their time "
            "differences do not include the delay."
        )
    masks = _live_lines(factors, geometry)
    singles, scale = fit_crystals(
        jnp.asarray(counts), geometry, masks[0] if masks else None, live, iterations, _PRIOR_COUNTS
    )
    shares = tof_shares(geometry)
    if is_timed:
        # These were counted in the bins, which may be only a part of the window.
        shares = shares / (shares.mean() * geometry.shape[0])
    return times(PairSums.of(geometry, singles), scale * shares.astype(scale.dtype), *masks)


def singles_randoms(
    singles_per_s: ArrayLike,
    geometry: SinogramGeometry,
    *,
    window_ns: ArrayLike | None = None,
    duration_s: ArrayLike,
    half_life_s: ArrayLike | None = None,
    factors: PerBin = 1.0,
) -> Term:
    """`randoms_from_singles` as a term, which stays compact and also gives the randoms of events."""
    singles = per_crystal("singles_per_s", singles_per_s, geometry)
    window_ns = geometry.scanner.coincidence_window_ns if window_ns is None else window_ns
    if window_ns is None:
        raise ValueError("The scanner states no coincidence window. Give its full width as `window_ns`.")
    check_nonnegative("window_ns", window_ns, "Give the coincidence window's full width.")
    check_nonnegative("duration_s", duration_s, "Give the frame's length in seconds.")
    scale = 1e-9 * jnp.asarray(window_ns) * duration_s
    if half_life_s is not None:
        scale *= mean_decay(half_life_s / 2, duration_s) / mean_decay(half_life_s, duration_s) ** 2
    scale = (scale * tof_shares(geometry, window_ns)).astype(singles.dtype)
    return times(PairSums.of(geometry, singles), scale, *_live_lines(factors, geometry))


def tof_shares(geometry: Geometry, window_ns: ArrayLike | None = None) -> Float[np.ndarray, "..."]:
    """The share of a line's randoms that each time-of-flight bin gets; it broadcasts to the bins.

    The window is by default the scanner's. If that states none, the bins are taken to fill it.
    """
    if (tof := geometry.tof) is None:
        return np.ones(())
    if window_ns is None and isinstance(geometry, SinogramGeometry):
        window_ns = geometry.scanner.coincidence_window_ns
    xp = jnp if is_traced(window_ns) else np
    window = tof.bins if window_ns is None else xp.asarray(window_ns) * (1000 * MM_PER_PS / tof.bin_mm)
    if is_traced(window) or tof.bins > (1 + _WINDOW_ROUNDING) * window > 0:
        shares = xp.diff(xp.clip(np.arange(tof.bins + 1) - tof.bins / 2, -window / 2, window / 2)) / window
    else:
        shares = np.array([1 / max(tof.bins, float(window))])
    return shares.reshape(-1, *(1,) * (len(geometry.shape) - 1))  # pyright: ignore[reportReturnType]


class _LiveLines(Term):
    """1 for each line whose factors are not all 0, and 0 for the others."""

    factors: Array | Term
    lines: Shape = eqx.field(static=True)

    @property
    def shape(self) -> Shape:
        return self.lines

    def on_views(self, views: Int[Array, " view"]) -> Float[Array, "..."]:
        is_live = (jnp.array(on_views(self.factors, views), ndmin=4) > 0).any(axis=0)
        shape = (*self.lines[:-2], len(views), self.lines[-1])
        return jnp.broadcast_to(is_live, shape).astype(jnp.float32)


def _live_lines(factors: PerBin, geometry: SinogramGeometry) -> tuple[Term, ...]:
    """A mask of the live lines, or nothing if the factors are one number."""
    factors = checked("factors", factors, geometry.shape)
    if math.prod(np.shape(factors)) == 1:
        return ()
    lines = (*(1,) * (geometry.tof is not None), *geometry.shape[-3:])
    return (_LiveLines(factors if isinstance(factors, Term) else jnp.asarray(factors), lines),)
