"""What a scanner makes of an image: the sensitivity, the model of a list of events, and simulated lists."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxpet._checks import as_float, check_nonnegative, check_shape, is_traced
from jaxpet.geometry import TOF, Events, ImageGrid, Lines, Scanner, SinogramGeometry
from jaxpet.geometry.bins import Bins, bins_of_events, checked_events, has_tof, modelled_lines
from jaxpet.geometry.field_of_view import FieldOfView
from jaxpet.geometry.sinogram import Geometry
from jaxpet.geometry.tof import FWHM_PER_SIGMA
from jaxpet.listmode.conversion import events_in_bins, generator, joined
from jaxpet.listmode.coverage import Coverage, can_check
from jaxpet.models import ListModeModel
from jaxpet.operators import LinearOperator
from jaxpet.physics import corrections
from jaxpet.physics.terms import PerBin, expanded_if_small, on_bins, on_views, times, total, view_blocks
from jaxpet.projectors import projector


class Scan:
    """Everything about a list-mode scan but its events. Keep one to reuse its sensitivity for many lists.

    It works on the host, a few views at a time, so it belongs outside `jit` and `vmap`. It reads its
    arguments as `pipeline.corrected_model` does; each value for the bins is an array or a term.

    Args:
        geometry: The bins that could have held an event: a sinogram's, or every crystal pair of a `Scanner`.
            With a span or mashing, events are projected along their bins' lines.
        grid: The image's grid.
        tof: The events' time-of-flight bins, if they are not the geometry's.
        normalisation: Each line's efficiency, with its number of crystal pairs. By default that number.
        efficiencies: One value for each `(ring, crystal)`, which weighs the pairs of that default.
        factors: Any further factor of each line.
        mu: An attenuation map in 1/mm.
        mu_grid: Its grid, if that is not `grid`.
        background: Expected randoms and scatter. One number is for each bin of the geometry, or each pair of
            a `Scanner`. Values without a time-of-flight axis are each line's total. Events in finer bins
            share a bin's evenly.
        fwhm_mm: The resolution, as for `GaussianBlur`.
        check_counts: Whether to refuse events that show activity outside `grid`, or a body outside `mu`.
    """

    def __init__(
        self,
        geometry: Geometry | Scanner,
        grid: ImageGrid,
        *,
        tof: TOF | None = None,
        normalisation: PerBin | None = None,
        factors: PerBin | None = None,
        efficiencies: ArrayLike | None = None,
        mu: ArrayLike | None = None,
        mu_grid: ImageGrid | None = None,
        background: PerBin = 0.0,
        fwhm_mm: ArrayLike | Sequence[float] | None = None,
        check_counts: bool = True,
    ) -> None:
        self.geometry, self.grid = geometry, grid
        self._bins = bins = corrections.binned_geometry(geometry, tof)
        self.tof = tof or bins.tof
        self._before, self._projected_grid = corrections.image_stage(bins, grid, fwhm_mm)
        line_shape = bins.shape if bins.tof is None else (1, *bins.shape[1:])
        self._normalisation = corrections.full_normalisation(
            geometry, line_shape, normalisation, efficiencies, factors
        )
        self._background = corrections.per_tof_bin("background", background, bins, geometry)
        self._mu, self._mu_grid, self._checks_counts = None, mu_grid or grid, check_counts
        if mu is not None:
            # A simulated object may fill its grid. If a measured one does, its counts show it.
            self._mu, self._mu_grid = corrections.checked_map(mu, self._mu_grid, bins, within=grid)

    @functools.cached_property
    def sensitivity(self) -> Float[Array, "..."]:
        """The counts expected from a unit of activity in each voxel."""
        lines, image = (
            projector(self._bins.with_tof(self._window), self._projected_grid),
            jnp.zeros((), float),
        )
        views = self._bins.shape[-2]
        for block, count in view_blocks(views, math.prod(lines.out_shape) // views):
            part = _backprojected(lines, on_views(self._factors, block), block, np.arange(len(block)) < count)
            # Otherwise the blocks would pile up, waiting their turn.
            image = jax.block_until_ready(image + part)
        return image if self._before is None else self._before.T(image)

    def model(self, events: Events | Lines) -> ListModeModel:
        """The model of one list's prompts. Those outside the geometry expect no counts, and solvers warn."""
        events, bins = self._located(events)
        terms, lines = self._terms(events, bins), modelled_lines(events, self._bins, bins)
        del bins
        operator, before = projector(lines, self._projected_grid), terms.pop("blur")
        return ListModeModel(operator if before is None else operator @ before, **terms)

    def terms(self, events: Events | Lines) -> dict[str, Any]:
        """The arguments of `ListModeModel` for one list, with `blur`, what precedes the projector, for it."""
        return self._terms(*self._located(events))

    def simulate(self, key: PRNGKeyArray, image: ArrayLike, trues: float | None = None) -> Lines:
        """Draw the events of one scan, shuffled. `trues` scales the image so that it gives that many."""
        check_shape("image", image, self.grid.shape)
        check_nonnegative("image", image, "Activity must be finite and at least 0.")
        image, found, rng = as_float(image), [], generator(key)
        if trues is not None:
            check_nonnegative("trues", trues, "Give the expected number of true events.")
            if not (expected := (self.sensitivity * image).sum()) > 0:
                raise ValueError("`image` gives no counts in this scan. Put activity in the field of view.")
            image = image * (trues / expected)
        if self._bins.tof not in (None, self.tof):
            raise ValueError("Simulate in the geometry's own time-of-flight bins: leave `tof` out.")
        image = image if self._before is None else self._before(image)
        geometry = self._bins.with_tof(self.tof)
        share = math.prod(self._bins.shape) / math.prod(geometry.shape)
        lines, views = projector(geometry, self._projected_grid), geometry.shape[-2]
        for block, count in view_blocks(views, math.prod(geometry.shape) // views):
            mean = np.asarray(lines.take_views(jnp.asarray(block))(image)) * np.asarray(
                on_views(self._factors, block)
            )
            mean = (mean + share * np.asarray(on_views(self._background, block)))[..., :count, :]
            # Independent Poisson counts are a Poisson total, shared out at random.
            edges = np.cumsum(mean, dtype=np.float64)
            draws = np.sort(rng.uniform(0, edges[-1], rng.poisson(edges[-1])))
            part = geometry.view_range(block[0], block[0] + count)
            found.append(events_in_bins(part, edges.searchsorted(draws, side="right")))
        return joined(found, rng)

    def _located(self, events: Events | Lines) -> tuple[Events | Lines, Bins]:
        events = checked_events(events.prompts if isinstance(events, Events) else events)
        if not has_tof(events) and self.tof is not None:
            raise ValueError("The events have no time of flight. Use a geometry or a scan without it.")
        if events.tof_bin is not None and events.tof != self.tof:
            raise ValueError("The events' time-of-flight bins are not this scan's. Give it `tof=events.tof`.")
        return events, bins_of_events(events, self._bins)

    def _terms(self, events: Events | Lines, bins: Bins) -> dict[str, Any]:
        if self._checks_counts and can_check(self._normalisation, self._background, self._mu):
            self._coverage.check(events, self.grid, self._mu, self._mu_grid)
        return {
            "blur": self._before,
            "sensitivity": self.sensitivity,
            "factors": on_bins(self._factors, bins, self._bins.shape),
            "background": self._event_background(events, bins) if self._has_background else 0.0,
            "total_background": self._total_background,
            "field_of_view": self._field_of_view,
        }

    @property
    def _window(self) -> TOF | None:
        """All the time-of-flight bins as one, which projects to their sum at a fraction of the cost."""
        widths = [tof.bins * tof.bin_mm for tof in (self.tof, self._bins.tof) if tof is not None]
        return None if self.tof is None else TOF(1, min(widths), self.tof.fwhm_mm)

    @functools.cached_property
    def _factors(self) -> PerBin:
        if self._mu is None:
            return self._normalisation
        attenuation = corrections.attenuation_term(self._mu, self._mu_grid, self._bins)
        return expanded_if_small(times(self._normalisation, attenuation))

    @functools.cached_property
    def _total_background(self) -> Float[Array, ""]:
        return total(self._background, self._bins.shape)

    @functools.cached_property
    def _field_of_view(self) -> Bool[Array, "..."] | None:
        """`None` for loose crystals, of which only the sensitivity tells what they see."""
        if isinstance(self._bins, SinogramGeometry) and not self._bins.scanner.has_rings:
            return None
        return FieldOfView.of(self._bins).mask(self.grid)

    @functools.cached_property
    def _coverage(self) -> Coverage:
        return Coverage(self._bins, self._normalisation, self._background)

    @property
    def _has_background(self) -> bool:
        return is_traced(self._total_background) or bool(self._total_background > 0)

    def _event_background(self, events: Events | Lines, bins: Bins) -> Any:
        shape, window = self._bins.shape, self._window
        background = on_bins(self._background, bins, shape) * np.float32(self._background_share(events))
        if window is None or events.tof_mm is None or events.tof_fwhm_mm is None:
            return background
        # An event without useful timing has a kernel that is flat, and wider than the window. Like its trues,
        # all of its line's background is spread over that width.
        width_mm = np.asarray(events.tof_fwhm_mm) * (math.sqrt(2 * math.pi) / FWHM_PER_SIGMA)
        is_untimed = width_mm > window.bin_mm
        if not is_untimed.any():
            return background
        lines = math.prod(self._bins.with_tof(None).shape)
        line_bins = (
            np.where(is_untimed & (bins >= 0), first + bins % lines, -1)
            for first in range(0, math.prod(shape), lines)
        )
        return (
            background * ~is_untimed
            + sum(on_bins(self._background, one, shape) for one in line_bins) / width_mm
        )

    def _background_share(self, events: Events | Lines) -> float:
        """The part of a bin's background that belongs to an event's own time-of-flight bin, or to a mm."""
        if not has_tof(events):
            return 1
        if (tof := self._bins.tof or self._window) is None:
            raise ValueError(
                "`background` cannot be spread over an unbounded `tof_mm`. Give `tof`, its range."
            )
        return (1 if events.tof is None or events.tof_bin is None else events.tof.bin_mm) / tof.bin_mm


def model(
    events: Events | Lines, geometry: Geometry | Scanner, grid: ImageGrid, **terms: Any
) -> ListModeModel:
    """The model of a list of events, with a sensitivity that covers every bin of `geometry`.

    The keywords are those of `Scan`: `normalisation`, `factors`, `mu`, `background`, `fwhm_mm` and so on.

    Example:
        >>> model = listmode.model(events, geometry, grid, mu=mu, fwhm_mm=4.0)
        >>> result = osem(model, events.counts, subsets=17)
    """
    if checked_events(events).tof_bin is not None or isinstance(events, Events):
        terms = {"tof": events.tof} | terms
    return Scan(geometry, grid, **terms).model(events)


def simulate(
    key: PRNGKeyArray,
    image: ArrayLike,
    geometry: Geometry | Scanner,
    grid: ImageGrid,
    *,
    trues: float | None = None,
    **terms: Any,
) -> Lines:
    """Draw the shuffled events of one scan of `image`. The other keywords are those of `Scan`.

    With `trues`, the image is first scaled so that it is expected to give that many events, background aside.
    """
    return Scan(geometry, grid, **terms).simulate(key, image, trues)


@eqx.filter_jit
def _backprojected(
    operator: LinearOperator,
    factors: Array,
    views: Int[ArrayLike, " view"],
    is_new: Bool[np.ndarray, " view"],
) -> Float[Array, "..."]:
    lines = operator.take_views(jnp.asarray(views))
    weights, is_used = (jnp.broadcast_to(values, lines.out_shape) for values in (factors, is_new[:, None]))
    return lines.apply_adjoint(jnp.where(is_used, as_float(weights), 0))
