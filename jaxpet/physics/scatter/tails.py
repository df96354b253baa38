"""Scaling simulated scatter to the bins that miss the body, which hold only scatter and randoms."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxpet._arithmetic import ratio
from jaxpet._checks import as_float, check_nonnegative, check_shape, is_traced, positive_number
from jaxpet.geometry import ImageGrid, SinogramGeometry
from jaxpet.geometry.tof import FWHM_PER_SIGMA
from jaxpet.physics.normalisation import check_geometry, summed_tof
from jaxpet.physics.scatter.simulation import checked_mu
from jaxpet.projectors import projector

# In 1/mm: below lung, and above the noise of air in a CT.
_BODY_MU = 1.5e-3
# Planes whose tails hold fewer scattered counts than about this take the scale of the whole scan.
_PRIOR_COUNTS = 100.0
POOLED_MM = 40.0


def scatter_tails(
    mu: ArrayLike, grid: ImageGrid, geometry: SinogramGeometry, *, margin_mm: float = 8.0
) -> Bool[Array, "plane view radial"]:
    """The bins whose lines pass all matter denser than 0.0015/mm by `margin_mm` or more.

    Matter in the map's end slices is taken to go on along z, because a map may be shorter than the scanner.
    """
    check_geometry(geometry)
    mu, margin_mm = checked_mu(mu, grid), positive_number("margin_mm", margin_mm)
    margins = tuple(math.ceil(margin_mm / side) for side in grid.voxel_mm)
    beyond_mm = np.abs(np.array(geometry.scanner.ring_z_mm) - grid.center_mm[0]).max() - grid.size_mm[0] / 2
    body = _grown(mu, margins, max(0, math.ceil(beyond_mm / grid.voxel_mm[0])))
    lengths = projector(geometry.with_tof(None), ImageGrid(body.shape, grid.voxel_mm, grid.center_mm))(body)
    return lengths < 0.1 * min(grid.voxel_mm)


@eqx.filter_jit
def _grown(mu: Float[Array, "z y x"], margins: tuple[int, ...], slices: int) -> Float[Array, "..."]:
    body = jnp.pad(mu > _BODY_MU, ((slices, slices), (0, 0), (0, 0)), mode="edge")
    for reach in np.diag(margins).tolist():
        size, padding = [2 * n + 1 for n in reach], [(2 * n, 2 * n) for n in reach]
        body = jax.lax.reduce_window(body, False, jnp.logical_or, size, (1, 1, 1), padding)
    return body.astype(jnp.float32)


def fit_tails(
    scatter: ArrayLike,
    prompts: ArrayLike,
    geometry: SinogramGeometry,
    tails: ArrayLike,
    *,
    randoms: ArrayLike = 0.0,
    smooth_mm: float = POOLED_MM,
) -> Float[Array, " plane"]:
    """The factor for each plane that makes `scatter` add up to `prompts - randoms` in the tails.

    Time-of-flight bins share a factor, and so do planes whose lines have their middles at the same z.

    Args:
        scatter: Simulated scatter in counts, that is, times the normalisation.
        prompts: The measured counts.
        geometry: Their geometry.
        tails: The bins to fit, such as `scatter_tails`. Under tracing, a scan with none keeps a factor of 1.
        randoms: Expected randoms, as in a model's background: they broadcast to `geometry.shape`.
        smooth_mm: The FWHM along z over which planes pool their counts.
    """
    scatter, prompts = summed_tof("scatter", scatter, geometry), summed_tof("prompts", prompts, geometry)
    check_shape("tails", tails, geometry.shape[-3:])
    check_nonnegative("randoms", randoms, "Give the expected randoms, which are finite and at least 0.")
    simulated, measured = _plane_sums(
        scatter, prompts, as_float(randoms), jnp.asarray(tails, bool), geometry.shape
    )
    if not is_traced(simulated) and not simulated.any():
        raise ValueError(
            "The tails hold no simulated scatter: the body fills the sinogram, or the image is empty. "
            "Keep more radial bins, or do without the tail fit."
        )
    middles, plane = np.unique(np.mean(geometry.axial_endpoints(), axis=0).round(3), return_inverse=True)
    overall, profile = pooled_ratio(
        measured, simulated, plane, middles, positive_number("smooth_mm", smooth_mm)
    )
    return overall * profile[plane]


@eqx.filter_jit
def _plane_sums(
    scatter: Array, prompts: Array, randoms: Array, tails: Array, shape: tuple[int, ...]
) -> tuple[Float[Array, " plane"], Float[Array, " plane"]]:
    randoms = jnp.broadcast_to(randoms, shape).reshape(-1, *shape[-3:]).sum(axis=0)
    # A dead bin expects no scatter, whatever randoms it was given.
    used = tails & (scatter > 0)
    return jnp.where(used, scatter, 0).sum(axis=(1, 2)), jnp.where(used, prompts - randoms, 0).sum(
        axis=(1, 2)
    )


@jax.jit
def pooled_ratio(
    measured: Float[Array, " part"],
    simulated: Float[Array, " part"],
    level: Int[Array, " part"],
    level_z_mm: Float[Array, " level"],
    smooth_mm: float,
) -> tuple[Float[Array, ""], Float[Array, " level"]]:
    """The ratio of the two totals, and how many times larger the ratio is near each level along z."""
    distance = (level_z_mm[:, None] - level_z_mm[None]) * (FWHM_PER_SIGMA / smooth_mm)
    kernel = jnp.exp(-0.5 * distance**2).astype(measured.dtype)
    overall = jnp.maximum(ratio(measured.sum(), simulated.sum(), 1), 0)
    top, bottom = (
        (kernel * jax.ops.segment_sum(sums, level, len(kernel))[None]).sum(axis=1)
        for sums in (measured, simulated)
    )
    return overall, jnp.maximum((top + _PRIOR_COUNTS) / (overall * bottom + _PRIOR_COUNTS), 0)
