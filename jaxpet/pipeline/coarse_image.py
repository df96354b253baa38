"""The coarse reconstruction whose scatter is simulated.

An image can mimic scatter with a faint haze, so a free image would leave the scatter's scale undetermined.
Two things prevent that. Air is empty unless it clearly holds activity. And where activity is no stronger than
such a haze, it is averaged widely, for otherwise noise that cannot go below 0 would itself become one.
"""

import math
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxpet._arithmetic import ratio
from jaxpet._module import Module
from jaxpet.geometry import TOF, ImageGrid, Lines, Scanner
from jaxpet.geometry.resampling import resample
from jaxpet.operators import LinearOperator
from jaxpet.physics import GaussianBlur
from jaxpet.physics.scatter.coarse import coarser
from jaxpet.physics.scatter.simulation import LEAST_MU, voxel_mm
from jaxpet.pipeline.coarse_scan import CoarseScan
from jaxpet.projectors import projector

Image = Float[Array, "z y x"]
PerLine = Float[Array, " line"]

# As shares of the scanner's radius: voxels that the merged lines resolve, the FWHM at which activity is
# judged, and that over which faint activity is averaged.
_VOXEL, _JUDGED_FWHM, _AVERAGED_FWHM = np.array([1 / 16, 1 / 32, 1 / 32]), 1 / 12, 1 / 5
# Air holds activity where it has more than the haze of all the scatter, and this share of the body's mean.
_LEAST_IN_AIR = 0.15
# Activity is faint below this many times that haze.
_FAINT = 1.5
# Momentum sharpens edges and clears cold regions, where EM alone is slow.
_PASSES, _SUBSETS, _MOMENTUM = 6, 8, 0.7
# A subset of a short scan may hold no count from a voxel, and must not erase it.
_LEAST_GAIN = 0.25


class CoarseImaging(Module):
    """Reconstructs a coarse scan, given an estimate of its scatter."""

    scan: CoarseScan
    operator: LinearOperator
    sensitivities: Float[Array, "subset z y x"]
    matter: Bool[Array, "z y x"]
    grid: ImageGrid = eqx.field(static=True)
    source_grid: ImageGrid = eqx.field(static=True)
    cylinder: Scanner = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        scan: CoarseScan,
        cylinder: Scanner,
        tof: TOF | None,
        grid: ImageGrid,
        mu: Array,
        mu_grid: ImageGrid,
    ) -> Self:
        coarse = coarser(grid, _VOXEL * cylinder.radius_mm)
        start, end = jnp.stack(scan.ends, axis=-1)
        if tof is None:
            lines = Lines(start, end)
        else:
            # Trues beyond the outermost time-of-flight bins were not counted.
            lines = Lines(
                start, end, TOF(1, tof.bins * tof.bin_mm, tof.fwhm_mm), np.zeros(len(start), np.int8)
            )
        operator = projector(lines, coarse)
        matter = eqx.filter_jit(resample)(mu, mu_grid, coarse) >= LEAST_MU
        source_grid = coarser(grid, voxel_mm(cylinder))
        return cls(scan, operator, _sensitivities(scan, operator), matter, coarse, source_grid, cylinder)

    def uniform(self) -> Image:
        """An image that gives as many counts as the scan has."""
        sensitivity = self.sensitivities.sum(axis=0)
        return (sensitivity > 0) * ratio(self.scan.counts.sum(), sensitivity.sum())

    def haze(self, scatter: PerLine) -> Image:
        """The image that mimics one count of scatter of this shape."""
        total, nothing = self.scan.counts.sum(), jnp.zeros_like(scatter)
        counts = ratio(scatter, scatter.sum()) * total
        return ratio(self.reconstruct(self.uniform(), nothing, counts=counts)[0], total)

    @eqx.filter_jit
    def restricted(self, image: Image, haze: Image) -> tuple[Image, Bool[Array, "z y x"]]:
        """The image without the haze in the air, and where it is faint."""
        seen = self.sensitivities.sum(axis=0) > 0
        smooth, haze = (self._mean_over(seen, each, _JUDGED_FWHM) for each in (image, haze))
        body, air = seen & self.matter, seen & ~self.matter
        body_mean = ratio((smooth * body).sum(), body.sum())
        # What fills the air is no source, but a background that was left out.
        fills_air = 2 * (air & (smooth > _LEAST_IN_AIR * body_mean)).sum() > air.sum()
        least = jnp.maximum(haze, jnp.where(fills_air, 1, _LEAST_IN_AIR) * body_mean)
        sources = air & (self._mean_over(air, image, _JUDGED_FWHM) > least)
        sources = jax.lax.reduce_window(sources, False, jnp.logical_or, (1, 3, 3), (1, 1, 1), "SAME")
        is_active = body | (air & (sources | (smooth > least)))
        return image * is_active, is_active & (smooth < _FAINT * haze)

    def reconstruct(
        self, image: Image, background: PerLine, faint: Array | None = None, counts: PerLine | None = None
    ) -> tuple[Image, PerLine]:
        """The image after some passes of OSEM, and its trues."""
        faint = jnp.zeros_like(self.matter) if faint is None else faint
        return self._reconstruct(image, self.scan.counts if counts is None else counts, background, faint)

    @eqx.filter_jit
    def source(self, image: Image) -> Image:
        """The activity on `source_grid`. Matter beyond the end rings is taken to be as active as at them."""
        z, rings = self.grid.axes_mm()[0], self.cylinder.ring_z_mm
        first, last = (np.abs(z - end).argmin() for end in (rings[0], rings[-1]))
        nearest = np.arange(len(z)).clip(first, last)
        is_beyond = (nearest != np.arange(len(z)))[:, None, None]
        return resample(jnp.where(is_beyond & ~self.matter, 0, image[nearest]), self.grid, self.source_grid)

    @eqx.filter_jit
    def _reconstruct(
        self, image: Image, counts: PerLine, background: PerLine, faint: Array
    ) -> tuple[Image, PerLine]:
        lines, factors = _subsets(self.scan, self.operator)

        @jax.checkpoint
        def update(image: Image, subset: tuple[Array, Array, Image]) -> tuple[Image, None]:
            lines, factors, sensitivity = subset
            operator = self.operator.take_views(lines)
            mean = factors * operator(image) + background[lines]
            gain = ratio(operator.T(factors * ratio(counts[lines], mean)), sensitivity, 1)
            return image * jnp.maximum(gain, _LEAST_GAIN), None

        def one_pass(state: tuple[Image, Image], _: None) -> tuple[tuple[Image, Image], None]:
            ahead, previous = state
            image = jax.lax.scan(update, ahead, (lines, factors, self.sensitivities))[0]
            image = jnp.where(faint, self._mean_over(faint, image, _AVERAGED_FWHM), image)
            return (image * jnp.clip(ratio(image, previous, 1), _LEAST_GAIN, 2) ** _MOMENTUM, image), None

        image = jax.lax.scan(one_pass, (image, image), length=_PASSES)[0][1]
        return image, self.scan.factors * self.operator(image)

    def _mean_over(self, mask: Bool[Array, "z y x"], image: Image, fwhm: float) -> Image:
        blur = GaussianBlur(self.grid, fwhm * self.cylinder.radius_mm)
        return ratio(*jax.vmap(blur)(jnp.stack([image * mask, mask.astype(image.dtype)])))


def _subsets(scan: CoarseScan, operator: LinearOperator) -> tuple[Array, Float[Array, "subset line"]]:
    """The lines of each subset, and their factors, which are 0 for padding."""
    count = len(scan.counts)
    ranks = jnp.arange(math.ceil(count / _SUBSETS) * _SUBSETS, dtype=jnp.int32).reshape(-1, _SUBSETS).T
    lines = operator.view_at(jnp.minimum(ranks, count - 1))
    return lines, jnp.where(ranks < count, scan.factors[lines], 0)


@eqx.filter_jit
def _sensitivities(scan: CoarseScan, operator: LinearOperator) -> Float[Array, "subset z y x"]:
    return jax.lax.map(lambda subset: operator.take_views(subset[0]).T(subset[1]), _subsets(scan, operator))
