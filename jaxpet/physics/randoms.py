"""Expected random coincidences, from delayed events or from singles.

A pair's randoms are the product of its crystals' singles, so a term keeps one number for each crystal.
"""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxpet._checks import as_float, check_nonnegative, is_traced, whole_number
from jaxpet.geometry import Events, Lines, SinogramGeometry
from jaxpet.geometry.bins import binned_chunks, has_tof
from jaxpet.geometry.sinogram import Geometry
from jaxpet.geometry.tof import MM_PER_PS
from jaxpet.physics.calibration import mean_decay
from jaxpet.physics.counts import line_counts
from jaxpet.physics.normalisation import (
    Crystals,
    PairSums,
    check_geometry,
    fit_crystals,
    match_crystal_counts,
    per_crystal,
)
from jaxpet.physics.terms import PerBin, Shape, Term, checked, on_views, times

# In a short frame many crystals see no delayed event, yet their randoms are not 0. This many counts stand
# for the belief that a crystal's singles lie within about half of the mean.
_PRIOR_COUNTS = 4.0
# Time-of-flight bins that exceed the coincidence window by less than this share fill it: both are rounded.
_WINDOW_ROUNDING = 0.01
# So few delayed events may all miss the bins by chance.
_FEW_EVENTS = 30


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
    bins, masks = geometry if is_timed else geometry.with_tof(None), _live_lines(factors, geometry)
    if isinstance(delayed, Events) and not is_traced(live) and _has_only_the_scanners_rule(masks, geometry):
        singles, scale = _fit_events(delayed, bins, live, whole_number("iterations", iterations))
        masks = ()
    else:
        counts, weights = jnp.asarray(line_counts("delayed", delayed, bins)), masks[0] if masks else None
        singles, scale = fit_crystals(counts, geometry, weights, live, iterations, _PRIOR_COUNTS)
    if is_list and len(delayed) > _FEW_EVENTS and not is_traced(scale) and scale == 0:
        raise ValueError(
            "No delayed event falls in a live bin. Check that they are this scanner's, and that their time "
            "differences do not include the delay."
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


def _has_only_the_scanners_rule(masks: tuple[Term, ...], geometry: SinogramGeometry) -> bool:
    """Whether each bin is one pair of crystals, and the masks leave out none that the scanner allows."""
    if geometry.merges_pairs:
        return False
    drops = [_drops_pairs(mask, PairSums.of(geometry)) for mask in masks]
    return not is_traced(drops) and not any(drops)


@eqx.filter_jit
def _drops_pairs(mask: Term, pairs: Term) -> Bool[Array, ""]:
    views = jnp.arange(pairs.shape[-2], dtype=jnp.int32)[:, None]
    return jax.lax.map(lambda view: (pairs.on_views(view) > mask.on_views(view)).any(), views).any()


def _fit_events(
    delayed: Events, geometry: SinogramGeometry, live: ArrayLike | None, iterations: int
) -> tuple[Crystals, Float[Array, ""]]:
    """`fit_crystals` with no pass over the sinogram, since it needs only each crystal's count."""
    with jax.ensure_compile_time_eval():
        scanner, is_live = geometry.scanner, per_crystal("live", live, geometry) > 0
    counts, usable = np.zeros(is_live.size, np.float32), np.asarray(is_live).ravel()
    for part, bins in binned_chunks(delayed, geometry):
        start, end = delayed.start_crystal[part], delayed.end_crystal[part]
        is_used = (bins >= 0) & scanner.in_coincidence(start, end) & usable[start] & usable[end]
        counts += np.bincount(np.append(start[is_used], end[is_used]).astype(np.intp), minlength=len(counts))
    (start, end), yx = geometry.crystal_pairs(), np.array(scanner.ring_yx_mm, np.float32)
    in_ring = np.zeros((scanner.crystals_per_ring,) * 2, bool)
    in_ring[start, end] = scanner.far_enough(yx[start], yx[end])
    rings = scanner.rings_in_coincidence() & (geometry.plane_of_rings() >= 0)
    return _match_fans(counts.reshape(is_live.shape), rings, in_ring, is_live, iterations)


@eqx.filter_jit
def _match_fans(
    counts: ArrayLike, rings: ArrayLike, in_ring: ArrayLike, is_live: Array, iterations: int
) -> tuple[Crystals, Float[Array, ""]]:
    """A pair is recorded if its `(start, end)` rings are, and so are its places within the rings."""
    counts, rings, in_ring, live = map(as_float, (counts, rings, in_ring, is_live))

    def counts_by_crystal(singles: Crystals) -> Float[Array, "2 ring crystal"]:
        with jax.default_matmul_precision("highest"):
            fans = rings @ singles @ in_ring.T + rings.T @ singles @ in_ring
        return jnp.stack([counts, singles * fans])

    return match_crystal_counts(counts_by_crystal, live, _PRIOR_COUNTS, iterations)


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
