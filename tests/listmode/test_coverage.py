"""Which grids and maps are refused, given counts from exact chords, and which ordinary scans are not."""

import functools

import numpy as np
import pytest
from quick_compilation import unoptimised  # noqa: F401

import jaxpet as jp
from jaxpet import listmode
from jaxpet.listmode.coverage import GridTooSmallError
from jaxpet.pipeline import corrected_model, scan_terms

WATER = 0.0096
SCANNER = jp.Scanner.cylinder(radius_mm=300, crystals_per_ring=128, rings=12, ring_spacing_mm=10)
GEOMETRY = jp.SinogramGeometry(SCANNER, 85, max_ring_difference=2)
GRID = jp.ImageGrid((23, 65, 65), (5.0, 8.0, 8.0))
# Rods along z: x, radius, and the z of both ends.
TORSO, ARMS = (0, 130, -999, 999), [(175, 40, -999, 999), (-175, 40, -999, 999)]
PHANTOM, NEEDLE = (20, 80, -20, 20), (170, 4, -999, 999)


@functools.cache
def chords(*rods):
    start, end = np.float64(GEOMETRY.endpoints())
    (dz, dy, dx), total = np.moveaxis(end - start, -1, 0), 0
    across = np.hypot(dy, dx)
    for x, radius, low, high in rods:
        to_y, to_x = -start[..., 1], x - start[..., 2]
        half = np.sqrt(np.maximum(radius**2 - ((dy * to_x - dx * to_y) / across) ** 2, 0)) / across
        middle = (dy * to_y + dx * to_x) / across**2
        first, last = np.sort([(z - start[..., 0]) / (dz + 1e-9) for z in (low, high)], axis=0)
        inside = np.minimum(middle + half, last) - np.maximum(middle - half, first)
        total = total + np.maximum(inside, 0) * np.hypot(across, dz)
    return total


def water(*rods, grid=GRID):
    z, y, x = np.ix_(*grid.axes_mm())
    inside = [(np.hypot(y, x - at) < radius) & (low <= z) & (z <= high) for at, radius, low, high in rods]
    return np.float32(WATER * np.any(inside, axis=0))


def measured(*rods, total=1e7, scatter=0.4, randoms=0.3):
    """Poisson counts, with scatter and randoms that no model here is told of."""
    trues = chords(*rods) * np.exp(-WATER * chords(*rods))
    broad = np.broadcast_to(np.exp(-0.5 * (np.linspace(-260, 260, 85) / 130) ** 2), trues.shape)
    parts = ((1 - scatter - randoms, trues), (scatter, broad), (randoms, np.ones(trues.shape)))
    return np.random.default_rng(0).poisson(sum(total * share * part / part.sum() for share, part in parts))


def bed():
    mu = np.zeros(GRID.shape, np.float32)
    mu[:, 54] = WATER
    return mu


@pytest.mark.parametrize(
    ("total", "scatter", "randoms"), [(30, 0, 0), (1e4, 0, 0), (1e9, 0.5, 0), (1e6, 0.3, 0.5)]
)
def test_ordinary_scans_run(total, scatter, randoms):
    tight = jp.ImageGrid((9, 21, 21), GRID.voxel_mm, (0, 0, 20))
    for rods, grid, mu in [
        ([TORSO], jp.ImageGrid((23, 33, 33), GRID.voxel_mm), water(TORSO) + bed()),
        ([TORSO, *ARMS], GRID, np.roll(water(TORSO, *ARMS), 1, axis=2)),
        ([PHANTOM], tight, np.roll(water(PHANTOM), 1, axis=0)),
        ([PHANTOM, NEEDLE], GRID, water(PHANTOM)),
        ([NEEDLE, (0, 4, -5, 5)], GRID, bed()),
        ([TORSO], GRID, np.full(GRID.shape, 1e-5)),
    ]:
        counts = measured(*rods, total=total, scatter=scatter, randoms=randoms)
        assert scan_terms(counts, GEOMETRY, grid, mu=mu, mu_grid=GRID).grid == grid


@pytest.mark.parametrize("total", [2e5, 1e8])
@pytest.mark.parametrize(
    ("rods", "shape"),
    [
        ([TORSO], (23, 25, 25)),
        ([TORSO], (15, 41, 41)),
        ([TORSO, *ARMS], (23, 37, 37)),
        ([PHANTOM], (3, 41, 41)),
    ],
    ids=["narrow", "short", "arms", "slab"],
)
def test_a_grid_that_cuts_activity_is_refused_or_enlarged(rods, shape, total):
    counts, grid = (
        measured(*rods, total=total, scatter=0.25, randoms=0.15),
        jp.ImageGrid(shape, GRID.voxel_mm),
    )
    with pytest.raises(GridTooSmallError, match="cuts through activity"):
        corrected_model(counts, GEOMETRY, grid)
    larger = scan_terms(counts, GEOMETRY, grid, enlarge_grid=True).grid
    assert water(*rods, grid=larger).sum() == pytest.approx(water(*rods).sum())
    assert all(np.isin(own, wider).all() for own, wider in zip(grid.axes_mm(), larger.axes_mm(), strict=True))


def test_a_steep_tail_of_scatter_is_no_edge_but_faint_arms_are():
    offset = np.abs(300 * np.sin(np.pi * np.arange(-42, 43) / 128))
    trues, scatter = 100 * chords(PHANTOM[:2] + TORSO[2:]), 6000 * np.clip(1 - offset / 190, 0, 0.6)
    grid = jp.ImageGrid((23, 31, 31), GRID.voxel_mm)
    corrected_model(trues + scatter, GEOMETRY, grid, mu=water(PHANTOM[:2] + TORSO[2:]), mu_grid=GRID)
    with pytest.raises(GridTooSmallError):
        corrected_model(trues + 25 * chords(*ARMS), GEOMETRY, grid)


def test_noise_in_the_air_of_a_map_is_not_matter():
    noise = np.random.default_rng(1).normal(0, 2.5e-4, GRID.shape).astype(np.float32)
    short = jp.ImageGrid((13, 65, 65), GRID.voxel_mm)
    corrected_model(measured(PHANTOM), GEOMETRY, GRID, mu=(water(PHANTOM) + noise)[5:-5], mu_grid=short)
    with pytest.raises(ValueError, match="body that the attenuation map lacks"):
        corrected_model(measured(TORSO, *ARMS, randoms=0), GEOMETRY, GRID, mu=water(TORSO) + noise)


def test_a_few_blank_slices_or_a_narrow_rim_are_refused_but_a_shifted_map_is_not():
    counts, gap = measured(TORSO, scatter=0.25, randoms=0.1), water(TORSO)
    gap[11:14] = 0
    for mu in (gap, gap + bed(), water((0, 108, -999, 999))):
        with pytest.raises(ValueError, match="body that the attenuation map lacks"):
            scan_terms(counts, GEOMETRY, GRID, mu=mu)
    scan_terms(counts, GEOMETRY, GRID, mu=np.roll(water(TORSO), 2, axis=2))


def test_the_tip_of_a_head_may_miss_its_map():
    def head(top):
        depths = np.arange(0, 90, 5)
        return [(0, np.sqrt(90**2 - (87.5 - d) ** 2), top - d - 5, top - d) for d in depths]

    scan_terms(measured(*head(32), total=1e8), GEOMETRY, GRID, mu=water(*head(22), (0, 90, -999, -60)))


@pytest.mark.parametrize("uptake", [60, 300])
def test_a_hot_organ_hides_neither_a_cut_nor_missing_arms(uptake):
    body = chords(TORSO, *ARMS)
    trues = (body + uptake * chords((0, 40, -999, 999))) * np.exp(-WATER * body)
    counts = np.random.default_rng(0).poisson(trues + 5)
    scan_terms(counts, GEOMETRY, GRID, mu=water(TORSO, *ARMS))
    with pytest.raises(ValueError, match="body that the attenuation map lacks"):
        scan_terms(counts, GEOMETRY, GRID, mu=water(TORSO))
    with pytest.raises(GridTooSmallError):
        scan_terms(counts, GEOMETRY, jp.ImageGrid((23, 25, 25), GRID.voxel_mm))


def test_events_are_checked_too():
    events = listmode.events_from_sinogram(measured(TORSO, *ARMS, total=2e5, randoms=0), GEOMETRY)
    with pytest.raises(GridTooSmallError):
        listmode.model(events, GEOMETRY, jp.ImageGrid((23, 25, 25), GRID.voxel_mm))
    table = jp.Scanner.from_crystals(SCANNER.crystals_mm().reshape(-1, 3))
    with pytest.raises(ValueError, match="body that the attenuation map lacks"):
        listmode.model(events, table, GRID, mu=water(TORSO))


@pytest.mark.parametrize("total", [1e6, 1e8])
@pytest.mark.parametrize(
    ("rods", "mapped"),
    [
        ([TORSO, *ARMS], TORSO),
        ([TORSO], (0, 90, -999, 999)),
        ([TORSO], (0, 130, -20, 999)),
        ([TORSO], (0, 130, -999, 42)),
        ([PHANTOM], NEEDLE),
    ],
    ids=["arms", "rim", "planes", "last slices", "all"],
)
def test_a_body_that_the_map_lacks_is_refused(rods, mapped, total):
    with pytest.raises(ValueError, match="body that the attenuation map lacks"):
        corrected_model(measured(*rods, total=total, randoms=0.1), GEOMETRY, GRID, mu=water(mapped))


@pytest.mark.parametrize(
    "build", [corrected_model, lambda _, *others, **keywords: listmode.Scan(*others, **keywords)]
)
def test_a_map_that_is_cut_or_in_another_unit_is_refused(build):
    counts, mu = np.zeros(GEOMETRY.shape), water(TORSO)
    for values, center_mm, message in [
        (mu[4:], (10, 0, 0), "ends at z = -37.5 mm"),
        (mu[:, :, :-22], (0, 0, -88), "ends at x = 84 mm"),
        (10 * mu, 0, "typically 0.096"),
        (mu / 10, 0, "typically 0.00096"),
        (mu - 0.005, 0, "negative"),
    ]:
        with pytest.raises(ValueError, match=message):
            build(
                counts,
                GEOMETRY,
                GRID,
                mu=values,
                mu_grid=jp.ImageGrid(values.shape, GRID.voxel_mm, center_mm),
            )
