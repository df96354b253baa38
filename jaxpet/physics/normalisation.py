"""Crystal efficiencies, and their product over the crystal pairs of each bin."""

import functools
from collections.abc import Callable
from typing import TypeGuard

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxpet._arithmetic import ratio
from jaxpet._checks import as_float, check_nonnegative, check_shape, is_traced, whole_number
from jaxpet._mapped import release
from jaxpet._module import Module
from jaxpet.geometry import Scanner, SinogramGeometry
from jaxpet.operators.frozen import Table, freeze, thaw
from jaxpet.operators.rows import TAPS, materialise, take_rows
from jaxpet.physics.terms import PerBin, Shape, Term, on_views

Crystals = Float[Array, "ring crystal"]
Bins = Float[Array, "plane view radial"]

# Bins that merge many pairs say little about each crystal. Momentum makes up for the short steps.
_MOMENTUM = 0.6


def live_crystals(scanner: Scanner) -> Bool[np.ndarray, "ring crystal"]:
    """Which positions hold a crystal: all but the scanner's gaps."""
    return scanner.live_crystals()


def has_crystal_pairs(geometry: object) -> TypeGuard[SinogramGeometry]:
    """Whether bins are sums over crystal pairs: not so if they are arc-corrected or resampled in angle."""
    if not isinstance(geometry, SinogramGeometry) or geometry.arc_bin_mm is not None:
        return False
    return 2 * geometry.views * geometry.mash == geometry.scanner.crystals_per_ring


def pairs_per_bin(geometry: SinogramGeometry, efficiencies: ArrayLike | None = None) -> Bins:
    """The sum, over the crystal pairs of each bin, of the product of their two efficiencies.

    This is the bin's share of a model's factors. It has no time-of-flight axis, and broadcasts along one.

    Args:
        geometry: Any span and mashing, but not arc-corrected.
        efficiencies: One value for each `(ring, crystal)`, with 0 for a dead crystal. By default 1, so
            that the result counts the pairs. Gaps and pairs out of coincidence count nothing in any case.
    """
    check_geometry(geometry)
    return PairSums.of(geometry.with_tof(None), efficiencies).expanded()


class PairSums(Term):
    """`pairs_per_bin` as a term. With time of flight it has that axis, of length 1."""

    pairs: "_Pairs" = eqx.field(repr=False)
    values: Crystals
    leading_shape: Shape = eqx.field(static=True)

    @classmethod
    def of(cls, geometry: SinogramGeometry, values: ArrayLike | None = None) -> "PairSums":
        """The sums of the products of one value for each `(ring, crystal)`, by default 1."""
        values = per_crystal("efficiencies", values, geometry)
        return cls(_Pairs.of(geometry), values, () if geometry.tof is None else (1,))

    @property
    def shape(self) -> Shape:
        planes, _, radial = self.pairs.geometry.shape
        return (*self.leading_shape, planes, len(self.pairs.views), radial)

    def on_views(self, views: Int[Array, " view"]) -> Float[Array, "..."]:
        @jax.checkpoint
        def one_view(view: Int[Array, ""]) -> Float[Array, "plane radial"]:
            start, end, allowed = self.pairs.in_view(view)
            return self.pairs.sums(self.values[:, start] * allowed, self.values[:, end])

        sums = jax.lax.map(one_view, views).swapaxes(0, 1)
        return sums.reshape(*self.leading_shape, *sums.shape)


def efficiencies_from_scan(
    counts: ArrayLike,
    geometry: SinogramGeometry,
    expected: ArrayLike,
    *,
    live: ArrayLike | None = None,
    iterations: int = 20,
) -> Crystals:
    """The most likely crystal efficiencies, with a mean of 1, from a scan of a known source.

    The model is `counts ~ scale * expected * pairs_per_bin(geometry, efficiencies)`.

    Args:
        counts: The scan, usually of a uniform cylinder. Time-of-flight bins are summed.
        geometry: Its geometry. Span 1 without mashing tells the crystals apart best.
        expected: What one pair of perfect crystals would count in each bin, on any scale, such as
            `attenuation_factors(A, mu) * A(cylinder)`. Bins where it is 0 are left out.
        live: Which positions hold a crystal. By default `live_crystals`.
        iterations: Passes over the sinogram.
    """
    counts, expected = summed_tof("counts", counts, geometry), summed_tof("expected", expected, geometry)
    efficiencies, scale = fit_crystals(counts, geometry, expected, live, iterations, 0.0)
    if not is_traced(scale) and scale == 0:
        raise ValueError(
            "`counts` is 0 wherever `expected` is not. Give a scan of the source that it describes."
        )
    return efficiencies


def check_geometry(geometry: object) -> SinogramGeometry:
    if not isinstance(geometry, SinogramGeometry):
        raise TypeError(f"A {type(geometry).__name__} has no rings of crystals. Use a SinogramGeometry.")
    return geometry


def per_crystal(name: str, values: ArrayLike | None, geometry: SinogramGeometry) -> Crystals:
    """Check one value for each crystal. `None` gives 1, and a gap has 0 whatever is given."""
    check_geometry(geometry)
    scanner = geometry.scanner
    values = live_crystals(scanner) if values is None else values
    check_shape(name, values, (scanner.rings, scanner.crystals_per_ring))
    check_nonnegative(name, values, "Give finite values of at least 0; a gap or a dead crystal has 0.")
    return as_float(values) * scanner.live_crystals()


def summed_tof(name: str, values: ArrayLike, geometry: SinogramGeometry) -> Bins:
    """Check a sinogram that may have the geometry's time-of-flight axis, and sum that axis."""
    check_geometry(geometry)
    has_tof = np.ndim(values) > 3 and geometry.tof is not None
    check_shape(name, values, geometry.shape if has_tof else geometry.shape[-3:])
    remedy = "Give finite values of at least 0, with nothing subtracted."
    if has_tof and isinstance(values, np.ndarray):
        # A bin at a time, so that a file of small integers is never held whole.
        total = np.zeros(values.shape[1:], np.float64 if values.dtype == np.float64 else np.float32)
        for one_bin in values:
            check_nonnegative(name, one_bin, remedy)
            total += one_bin
            release(values)
        return as_float(total)
    check_nonnegative(name, values, remedy)
    return _sum_first(values) if has_tof else as_float(values)


def fit_crystals(
    counts: Bins,
    geometry: SinogramGeometry,
    weights: PerBin | None,
    live: ArrayLike | None,
    iterations: int,
    prior_counts: float,
) -> tuple[Crystals, Float[Array, ""]]:
    """Fit `counts ~ scale * weights * pairs_per_bin(values)`; return values with a mean of 1, and the scale.

    `prior_counts` draws each value towards the mean, with the weight of that many counts.
    """
    start = (per_crystal("live", live, geometry) > 0).astype(counts.dtype)
    iterations = whole_number("iterations", iterations)
    return _fit(_Pairs.of(geometry), counts, weights, start, prior_counts, iterations)


class _Pairs(Module):
    """Which crystals each bin joins. An index one past the last ring or plane stands for none."""

    geometry: SinogramGeometry = eqx.field(static=True)
    views: Int[Array, " view"]
    crystal_yx_mm: Table
    start_ring: Int[Array, "pair plane"]
    end_ring: Int[Array, "pair plane"]
    plane: Int[Array, "start_ring end_ring"]

    @classmethod
    def of(cls, geometry: SinogramGeometry) -> "_Pairs":
        # Raises for bins that were arc-corrected or resampled.
        geometry.crystals_in(np.arange(0))
        plane = np.where(geometry.scanner.rings_in_coincidence(), geometry.plane_of_rings(), -1)
        pairs = np.argwhere(plane >= 0)[np.argsort(plane[plane >= 0], kind="stable")]
        planes = plane[tuple(pairs.T)]
        place = np.arange(len(planes)) - np.searchsorted(planes, planes)
        rings = np.full((2, place.max(initial=0) + 1, geometry.planes), geometry.scanner.rings)
        rings[:, place, planes] = pairs.T
        views, yx = np.array(geometry.view_indices, np.int32), np.array(geometry.scanner.ring_yx_mm)
        tables = (views, yx, *rings, np.where(plane < 0, geometry.planes, plane))
        return cls(geometry.all_views().with_tof(None), *freeze(tables))

    def in_view(self, view: Int[Array, ""]) -> tuple[Array, Array, Bool[Array, "1 mash radial"]]:
        """The start and end crystals, each `(mash, radial)`, and whether they can be in coincidence."""
        start, end = self.geometry.crystals_in(self.views[view][None])
        yx = thaw(self.crystal_yx_mm)
        return start[0], end[0], self.geometry.scanner.far_enough(yx[start], yx[end])

    def sums(self, start: Array, end: Array) -> Float[Array, "plane radial"]:
        """One view of `pairs_per_bin`, from the values at its two ends, each `(ring, mash, radial)`."""
        start, end = _padded(start), _padded(end)

        def add(total: Array, rings: tuple[Array, Array]) -> tuple[Array, None]:
            return total + take_rows(start, rings[0]) * take_rows(end, rings[1]), None

        total = jnp.zeros_like(start, shape=(self.start_ring.shape[1], *start.shape[1:]))
        return jax.lax.scan(add, total, (self.start_ring, self.end_ring), unroll=TAPS)[0].sum(axis=1)

    def fans(self, bins: Float[Array, "plane radial"], start: Array, end: Array) -> tuple[Array, Array]:
        """The gradient of `vdot(bins, sums(start, end))`, by gathers, which are far quicker than scatters."""
        bins = _padded(bins)[:, None]

        def add(total: Array, partner: tuple[Array, Array]) -> tuple[Array, None]:
            return total + take_rows(bins, partner[0]) * partner[1][None], None

        return (
            jax.lax.scan(add, jnp.zeros_like(start), (self.plane.T, end), unroll=TAPS)[0],
            jax.lax.scan(add, jnp.zeros_like(end), (self.plane, start), unroll=TAPS)[0],
        )


def _padded(values: Array) -> Array:
    return materialise(lambda: jnp.concatenate([values, jnp.zeros_like(values[:1])]))


@jax.jit
def _sum_first(values: ArrayLike) -> Array:
    return as_float(values).sum(axis=0)


@functools.partial(jax.jit, static_argnames="iterations")
def _fit(
    pairs: _Pairs, counts: Bins, weights: PerBin | None, live: Crystals, prior_counts: float, iterations: int
) -> tuple[Crystals, Float[Array, ""]]:
    def counts_by_crystal(values: Crystals) -> Float[Array, "2 ring crystal"]:
        """Each crystal's share of the counts, and what it is expected to count at a scale of 1."""

        @jax.checkpoint
        def add_view(totals: Array, view: Int[Array, ""]) -> tuple[Array, None]:
            first, second, allowed = pairs.in_view(view)
            start, end, seen = values[:, first] * allowed, values[:, second], counts[:, view]
            weight = on_views(1.0 if weights is None else weights, view[None])
            weight = jnp.broadcast_to(weight, (1, len(seen), 1, seen.shape[1]))[0, :, 0].astype(seen.dtype)
            excess = ratio(jnp.where(weight > 0, seen, 0), pairs.sums(start, end), 0)
            at_start, at_end = (
                jnp.stack(fans)
                for fans in zip(*(pairs.fans(b, start, end) for b in (excess, weight)), strict=True)
            )
            return totals.at[:, :, first].add(at_start * allowed[None]).at[:, :, second].add(at_end), None

        totals = jnp.zeros_like(counts, shape=(2, *values.shape))
        return values[None] * jax.lax.scan(add_view, totals, jnp.arange(counts.shape[1]))[0]

    return match_crystal_counts(counts_by_crystal, live, prior_counts, iterations)


def match_crystal_counts(
    counts_by_crystal: Callable[[Crystals], Float[Array, "2 ring crystal"]],
    live: Crystals,
    prior_counts: float,
    iterations: int,
) -> tuple[Crystals, Float[Array, ""]]:
    """The iteration of `fit_crystals`, given what each crystal counted and would count with some values."""

    def normalised(values: Crystals) -> Crystals:
        return ratio(values * live.sum(), values.sum(), 0)

    @jax.checkpoint
    def step(state: tuple[Crystals, Crystals], _: None) -> tuple[tuple[Crystals, Crystals], None]:
        values, previous = state
        seen, expected = counts_by_crystal(values)
        expected *= ratio(seen.sum(), expected.sum(), 0)
        # Both ends of a pair move at once, so each takes the square root of EM's gain.
        gain = ratio(seen + prior_counts, expected + prior_counts * values, 1)
        updated = normalised(values * _power(gain, 0.5))
        return (updated * _power(ratio(updated, previous, 1), _MOMENTUM), updated), None

    (_, values), _ = jax.lax.scan(step, (live, live), length=iterations)
    seen, expected = counts_by_crystal(values)
    return values, ratio(seen.sum(), expected.sum(), 0)


def _power(base: Array, exponent: float) -> Array:
    return jnp.where(base > 0, jnp.where(base > 0, base, 1) ** exponent, 0)
