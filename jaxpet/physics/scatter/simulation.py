"""Single-scatter simulation (Watson, IEEE Trans. Nucl. Sci. 47, 2000; with time of flight, 54, 2007)."""

import functools
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxpet._checks import as_float, check_nonnegative, check_shape, positive_number
from jaxpet.geometry import TOF, ImageGrid, Scanner, SinogramGeometry
from jaxpet.geometry.resampling import resample
from jaxpet.operators.rows import materialise, total
from jaxpet.physics.normalisation import check_geometry
from jaxpet.physics.scatter.coarse import coarser
from jaxpet.physics.scatter.compton import EnergyWindow, angular_density, attenuation_gain
from jaxpet.physics.scatter.legs import LegLayout, Legs, Sampler, trace_legs
from jaxpet.physics.scatter.table import ScatterTable, tof_nodes_mm
from jaxpet.physics.scatter.term import Scatter

# STIR's simulation is this many times the physical single scatter. Ours follows, so scales carry over.
STIR_SCALE = 7.5 / (2 * math.pi)
# In 1/mm, a twentieth of water. Thinner matter attenuates, but holds no scatter point.
LEAST_MU = 5e-4

# At a detail of 1: detectors in a ring and samples on a leg; rings, points and voxels in one radius.
_CRYSTALS, _SAMPLES, _RINGS, _POINTS, _VOXELS = 64, 64, 8, 16, 48
# Scatter points lie within this share of the radius, and within that share of it beyond the end rings.
_BORE, _OVERHANG = 0.9, 0.5
_COLUMNS_AT_ONCE = 8


def simulate_scatter(
    activity: ArrayLike,
    mu: ArrayLike,
    grid: ImageGrid,
    geometry: SinogramGeometry,
    window: EnergyWindow | None = None,
    *,
    mu_grid: ImageGrid | None = None,
    detail: float = 1.0,
) -> Float[Array, "..."]:
    """The pairs in each bin of which one photon scattered once, in the units of `projector(geometry, grid)`.

    Multiply the result by all of a model's factors except attenuation to get counts. With time of flight each
    TOF bin is simulated. The work is done on a coarse scanner and interpolated to `geometry`.

    Args:
        activity: The image.
        mu: Attenuation at 511 keV in 1/mm.
        grid: The grid of `activity`.
        geometry: Any sinogram of a scanner that is roughly a cylinder.
        window: The energy window and resolution. By default `EnergyWindow.of(geometry.scanner)`.
        mu_grid: The grid of `mu`. By default `grid`.
        detail: Multiplies the density of detectors and scatter points along each axis. Time grows as about
            its seventh power.
    """
    table = scatter_table(activity, mu, grid, geometry, window, mu_grid or grid, detail)
    return Scatter(table, geometry).expanded()


def scatter_table(
    activity: ArrayLike,
    mu: ArrayLike,
    grid: ImageGrid,
    geometry: SinogramGeometry,
    window: EnergyWindow | None,
    mu_grid: ImageGrid,
    detail: float = 1.0,
) -> ScatterTable:
    """`simulate_scatter`, before it is interpolated."""
    activity = checked_image("activity", activity, grid, "Activity must be finite and at least 0.")
    mu = checked_mu(mu, mu_grid).astype(activity.dtype)
    check_geometry(geometry)
    if not isinstance(window, EnergyWindow | None):
        raise TypeError(
            f"`window` is a {type(window).__name__}. Use `EnergyWindow(low_kev, high_kev, resolution)`."
        )
    operands = jax.tree.map(
        lambda value: jnp.asarray(value, activity.dtype), window or EnergyWindow.of(geometry.scanner)
    )
    plan = _plan(geometry, mu_grid, positive_number("detail", detail), activity.dtype)
    return _simulate(activity, mu, grid, mu_grid, plan, operands)


def checked_grid(name: str, grid: ImageGrid) -> ImageGrid:
    if not isinstance(grid, ImageGrid) or grid.ndim != 3:
        raise ValueError(
            f"Scatter needs a 3D ImageGrid for `{name}`. For one slice, use the shape (1, y, x)."
        )
    return grid


def checked_image(name: str, values: ArrayLike, grid: ImageGrid, remedy: str) -> Float[Array, "z y x"]:
    check_shape(name, values, checked_grid(name, grid).shape)
    check_nonnegative(name, values, remedy)
    return as_float(values)


def checked_mu(mu: ArrayLike, grid: ImageGrid) -> Float[Array, "z y x"]:
    return checked_image("mu", mu, grid, "Attenuation is in 1/mm and at least 0: clip or repair the map.")


def voxel_mm(scanner: Scanner, detail: float = 1.0) -> float:
    """The size of the voxels over which images are averaged."""
    return scanner.radius_mm / (_VOXELS * detail)


def coarse_scanner(scanner: Scanner, detail: float = 1.0) -> Scanner:
    """The cylinder of few detectors that stands for a scanner."""
    crystals = scanner.crystals_mm()
    radii = np.linalg.norm(crystals[..., 1:], axis=-1)
    radius, z = float(radii.mean()), np.unique(crystals[..., 0].round(3))
    if np.ptp(radii) > 0.2 * radius:
        raise ValueError(
            f"The scatter simulation needs a scanner close to a cylinder, but these crystals lie "
            f"{radii.min():.0f} to {radii.max():.0f} mm from the axis. Estimate its scatter by other means."
        )
    rings = math.ceil(np.ptp(z) / radius * _RINGS * detail) + 1
    return Scanner.cylinder(
        radius_mm=radius,
        crystals_per_ring=2 * max(4, round(_CRYSTALS * detail / 2)),
        ring_z_mm=(z if len(z) == scanner.rings <= rings else np.linspace(z[0], z[-1], rings)).tolist(),
    )


def point_grid(mu_grid: ImageGrid, coarse: Scanner, detail: float = 1.0) -> ImageGrid:
    """The grid whose voxel centres may be scatter points."""
    whole, reach = coarser(mu_grid, coarse.radius_mm / (_POINTS * detail)), _OVERHANG * coarse.radius_mm
    z, y, x = whole.axes_mm()
    z = z[(z >= coarse.ring_z_mm[0] - reach) & (z <= coarse.ring_z_mm[-1] + reach)]
    if z.size == 0 or math.hypot(np.abs(y).min(), np.abs(x).min()) >= _BORE * coarse.radius_mm:
        raise ValueError(f"`mu` lies outside the scanner, on {mu_grid}. The origin is the scanner's centre.")
    return ImageGrid((z.size, *whole.shape[1:]), whole.voxel_mm, (z.mean(), *whole.center_mm[1:]))


class _Plan(NamedTuple):
    """What depends on the geometry alone.

    `columns` numbers the `(y, x)` of `points` within the bore. `gaps` are the numbers of crystals from the
    start of a pair to its end that are simulated: up to half the ring, since the others are those reversed.
    """

    layout: LegLayout
    points: ImageGrid
    columns: Array
    column_yx: Array
    frequencies: Array | None
    tof_bins: Array | None
    gaps: range
    cylinder: Scanner
    tof: TOF | None
    voxel_mm: float


@functools.lru_cache(maxsize=2)
def _plan(geometry: SinogramGeometry, mu_grid: ImageGrid, detail: float, dtype: Any) -> _Plan:
    coarse = coarse_scanner(geometry.scanner, detail)
    points, radius, samples = (
        point_grid(mu_grid, coarse, detail),
        coarse.radius_mm,
        math.ceil(_SAMPLES * detail),
    )
    level_z, *across = points.axes_mm()
    yx = np.stack(np.meshgrid(*across, indexing="ij"), axis=-1).reshape(-1, 2)
    columns = np.flatnonzero(np.linalg.norm(yx, axis=1) < _BORE * radius)
    ring_z = np.array(coarse.ring_z_mm)
    layout = (np.array(coarse.ring_yx_mm), ring_z, level_z, (np.arange(samples) + 0.5) / samples)

    widest = radius + np.linalg.norm(yx[columns], axis=1).max()
    longest = math.hypot(widest, np.abs(ring_z[:, None] - level_z).max())
    tof = (None, None) if geometry.tof is None else _fourier_series(geometry.tof, longest, widest / samples)

    def on_device(table: np.ndarray) -> Array:
        with jax.ensure_compile_time_eval():
            return jnp.asarray(table, dtype if table.dtype.kind == "f" else jnp.int32)

    layout, columns, column_yx, frequencies, tof_bins = jax.tree.map(
        on_device, (layout, columns, yx[columns], *tof)
    )
    gaps, voxel = _gaps(geometry, coarse.crystals_per_ring), voxel_mm(coarse, detail)
    return _Plan(
        LegLayout(*layout),
        points,
        columns,
        column_yx,
        frequencies,
        tof_bins,
        gaps,
        coarse,
        geometry.tof,
        voxel,
    )


def _gaps(geometry: SinogramGeometry, crystals: int) -> range:
    narrowest = 0
    if geometry.scanner.offsets is None:
        start, end = (yx[..., 0] + 1j * yx[..., 1] for yx in geometry.transaxial_endpoints())
        # Interpolation reads up to two crystals to either side of each end.
        narrowest = math.floor(np.abs(np.angle(end / start)).min() / (2 * math.pi) * crystals) - 3
    return range(max(0, narrowest), crystals // 2 + 1)


def _fourier_series(
    tof: TOF, reach_mm: float, step_mm: float
) -> tuple[Float[np.ndarray, " frequency"], Float[np.ndarray, "tof frequency 2"]]:
    """The frequencies that the kernel passes, and the weights that turn a spectrum into time-of-flight bins.

    A scattered pair seems to come from at most `reach_mm` off its line's middle, and `step_mm` is resolved.
    """
    sigma = max(tof.sigma_mm, step_mm)
    period = reach_mm + tof.bins * tof.bin_mm / 2 + 3 * sigma
    frequency = np.arange(0, 3.5 / sigma, 2 * np.pi / period)
    response = np.exp(-0.5 * (sigma * frequency) ** 2) * np.sinc(frequency * tof.bin_mm / (2 * np.pi))
    weight = np.where(frequency > 0, 2, 1) * response * tof.bin_mm / period
    phase = tof_nodes_mm(tof)[:, None] * frequency
    return frequency, np.stack([weight * np.cos(phase), -weight * np.sin(phase)], axis=-1)


@eqx.filter_jit
def _simulate(
    activity: Array, mu: Array, grid: ImageGrid, mu_grid: ImageGrid, plan: _Plan, window: EnergyWindow
) -> ScatterTable:
    samplers = [Sampler.of(*image, plan.voxel_mm, plan.layout) for image in ((activity, grid), (mu, mu_grid))]
    at_points = resample(mu, mu_grid, plan.points).reshape(plan.points.shape[0], -1).T[plan.columns]
    cross_section = jnp.where(at_points < LEAST_MU, 0, at_points) * math.prod(plan.points.voxel_mm)

    # With the empty columns last, whole groups of them are skipped, and no shape depends on the map.
    order = jnp.argsort(~cross_section.any(axis=1))
    groups = [
        jnp.pad(values[order], ((0, -len(order) % _COLUMNS_AT_ONCE), (0, 0))).reshape(
            -1, _COLUMNS_AT_ONCE, values.shape[1]
        )
        for values in (plan.column_yx, cross_section)
    ]

    def from_columns(column_yx: Array, cross_section: Array) -> Float[Array, "gap tof crystal ring ring"]:
        legs = trace_legs(samplers[0], samplers[1], plan.layout, column_yx, cross_section, plan.frequencies)
        across = jax.checkpoint(lambda gap: _across_gap(legs, gap, window, plan.tof_bins))
        return jax.lax.map(across, jnp.asarray(plan.gaps))

    def add(so_far: Array, group: list[Array]) -> tuple[Array, None]:
        return jax.lax.cond(group[1].any(), lambda: so_far + from_columns(*group), lambda: so_far), None

    crystals, rings = len(plan.layout.crystal_yx), len(plan.layout.ring_z)
    bins = 1 if plan.tof_bins is None else len(plan.tof_bins)
    empty = jnp.zeros_like(activity, shape=(len(plan.gaps), bins, crystals, rings, rings))
    pairs = jax.lax.scan(jax.checkpoint(add), empty, groups)[0].swapaxes(0, 1)
    # A pair on a cylinder sees unscattered photons in proportion to cos(slope)^4 / (2 radius)^2.
    scale = STIR_SCALE * (2 * plan.cylinder.radius_mm) ** 2 / window.accepted(jnp.ones((), activity.dtype))
    return ScatterTable(_by_both_crystals(pairs * scale, plan.gaps), plan.cylinder, plan.tof)


def _by_both_crystals(
    pairs: Float[Array, "tof gap crystal ring ring"], gaps: range
) -> Float[Array, "tof crystal crystal ring ring"]:
    crystals = pairs.shape[2]
    start, end = np.indices((crystals, crystals))
    gap = (end - start) % crystals
    is_reversed, gap = gap > crystals // 2, np.minimum(gap, crystals - gap)
    pairs = jnp.pad(pairs, ((0, 0), (gaps.start, 0), (0, 0), (0, 0), (0, 0)))
    # Swapping a line's ends reverses its time-of-flight bins.
    both_ways = jnp.stack([pairs, pairs[::-1].swapaxes(-1, -2)], axis=1)
    return both_ways[:, is_reversed.astype(int), gap, np.where(is_reversed, end, start)]


def _across_gap(
    legs: Legs, gap: Array, window: EnergyWindow, tof_bins: Float[Array, "tof frequency 2"] | None
) -> Float[Array, "tof crystal start_ring end_ring"]:
    """The sum over points, for all pairs of detectors that are `gap` crystals apart."""
    start = jax.tree.map(lambda values: values[..., :, None, :], legs)
    end = materialise(lambda: jax.tree.map(lambda values: jnp.roll(values, -gap, axis=-3), legs))
    end = jax.tree.map(lambda values: values[..., None, :, :], end)

    def scattered() -> list[Array]:
        """The chance that a photon which scatters at a point is counted at the end, and that at the start."""
        cosine = -total(a * b for a, b in zip(start.direction, end.direction, strict=True))
        chance, gain = angular_density(cosine) * window.accepted(cosine), attenuation_gain(cosine)
        return [chance * leg.solid_angle * jnp.exp(-gain * leg.depth) for leg in (end, start)]

    if tof_bins is None:
        terms = materialise(
            lambda: total(leg.source * to for leg, to in zip((start, end), scattered(), strict=True))
        )
        return terms.sum(axis=-1)[None]

    to_end, to_start = materialise(scattered)

    @jax.checkpoint
    def at_frequency(spectra: tuple[Any, ...]) -> Float[Array, "2 crystal ring ring"]:
        def terms() -> tuple[Array, Array]:
            (a, b), (c, d) = _product(*spectra[:2]), _product(*spectra[2:])
            # A source on the end's leg lies the other way along the line, which conjugates its spectrum.
            return to_end * a + to_start * c, to_end * b - to_start * d

        return jnp.stack([part.sum(axis=-1) for part in materialise(terms)])

    spectrum = jax.lax.map(at_frequency, (start.source, end.delay, end.source, start.delay))
    return jnp.tensordot(tof_bins, spectrum, 2, precision=jax.lax.Precision.HIGHEST)


def _product(a: Float[Array, "2 ..."], b: Float[Array, "2 ..."]) -> tuple[Array, Array]:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]
