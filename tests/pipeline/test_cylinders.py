"""A uniform cylinder, longer than the scanner, comes out uniform from exact chords, or is refused."""

import types

import numpy as np
import pytest
from quick_compilation import unoptimised  # noqa: F401

import jaxpet as jp
from jaxpet import listmode
from jaxpet.geometry import Events
from jaxpet.pipeline import corrected_model

WATER = 0.0096


def random_scanner(rng):
    rings, radius = int(rng.integers(2, 9)), rng.uniform(150, 300)
    z = np.cumsum(rng.uniform(4, 10) + (np.arange(rings) % 3 == 0) * rng.choice([0, 2.5]))
    properties = {"ring_z_mm": z - z.mean(), "view_offset_deg": rng.uniform(0, 10)}
    if rng.random() < 0.3:
        properties |= {"gaps": range(0, 96, 8), "max_ring_difference": int(rng.integers(1, rings))}
    if rng.random() < 0.5:
        return jp.Scanner.cylinder(radius_mm=radius, crystals_per_ring=96, **properties)
    return jp.Scanner.polygon(
        radius_mm=radius, blocks=12, crystals_per_block=8, crystal_pitch_mm=radius / 15.5, **properties
    )


def random_grid(rng, scanner, radius, cut):
    """Its faces hold the cylinder inside the scanner, however tightly, unless `cut` names an axis."""
    z = scanner.ring_z_mm
    thickness, side = (
        rng.uniform(0.25, 1.2) * (z[-1] - z[0]) / (len(z) - 1),
        scanner.radius_mm / rng.uniform(18, 30),
    )
    length = (z[-1] - z[0]) * (rng.uniform(0.3, 0.9) if cut == "z" else rng.choice([1, 1.3]))
    width = 2 * radius * (rng.uniform(0.6, 0.95) if cut == "across" else rng.choice([1, 1.4]))
    shape = np.ceil([length / thickness, width / side, width / side]).astype(int)
    return jp.ImageGrid(shape, (thickness, side, side), ((z[0] + z[-1]) / 2, 0, 0))


def disc(grid, radius):
    """The share of each voxel inside the cylinder."""
    y, x = (
        (axis[:, None] + grid.voxel_mm[-1] * np.linspace(-0.4, 0.4, 5)).ravel() for axis in grid.axes_mm()[1:]
    )
    inside = (np.hypot(y[:, None], x) < radius).reshape(grid.shape[1], 5, -1, 5).mean(axis=(1, 3))
    return np.broadcast_to(inside, grid.shape).astype(np.float32)


def random_scan(seed):
    rng = np.random.default_rng(seed)
    scanner = random_scanner(rng)
    span, mash, limit = (
        int(rng.choice(values)) for values in ([1, 2, 3, 5, 7], [1, 2], range(scanner.rings))
    )
    geometry = jp.SinogramGeometry(scanner, 55, span, mash, max(limit, min(span // 2, scanner.rings - 1)))
    radius, cuts = (
        scanner.radius_mm * rng.uniform(0.3, 0.55),
        rng.choice(["", "z", "across"], 2, p=[0.76, 0.12, 0.12]),
    )
    grid, keywords = random_grid(rng, scanner, radius, cuts[0]), {}

    pairs = np.triu_indices(scanner.rings * 96, 1)
    pairs = Events(*pairs)[scanner.in_coincidence(*pairs) & (pairs[0] % 96 != pairs[1] % 96)]
    lines = pairs.lines(scanner)
    dz, dy, dx = np.float64(lines.end - lines.start).T
    across = np.hypot(dy, dx)
    offset = (dy * lines.start[:, 2] - dx * lines.start[:, 1]) / across
    counts = chords = 2 * np.sqrt(np.maximum(radius**2 - offset**2, 0)) * np.hypot(1, dz / across)
    if rng.random() < 0.7:
        keywords["mu_grid"] = mu_grid = random_grid(rng, scanner, radius, cuts[1])
        keywords["mu"], counts = WATER * disc(mu_grid, radius), counts * np.exp(-WATER * chords)
    else:
        cuts[1] = ""
    if rng.random() < 0.5:
        keywords["efficiencies"] = values = rng.uniform(0.6, 1.4, (scanner.rings, 96))
        counts = counts * values.flat[pairs.start_crystal] * values.flat[pairs.end_crystal]
    if rng.random() < 0.4:
        keywords["resolution_mm"] = rng.uniform(0.5, 2) * grid.voxel_mm[0]

    def binned(values):
        bins = listmode.bins_of_events(pairs, geometry)
        return np.bincount(bins + 1, values, 1 + np.prod(geometry.shape))[1:].reshape(geometry.shape)

    prompts = binned(counts)
    if rng.random() < 0.5:
        keywords[rng.choice(["delayed", "randoms"])] = randoms = binned(np.full(len(pairs), 5.0))
        prompts = prompts + randoms
    return types.SimpleNamespace(**locals())


def slice_means(scan):
    model = corrected_model(scan.prompts, scan.geometry, scan.grid, **scan.keywords)
    image, z = np.asarray(jp.mlem(model, scan.prompts, 60).image), scan.grid.axes_mm()[0]
    between = (scan.scanner.ring_z_mm[0] - 1e-6 <= z) & (z <= scan.scanner.ring_z_mm[-1] + 1e-6)
    return image[between][:, disc(scan.grid, 0.7 * scan.radius)[0] > 0.5].mean(axis=1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 3, 9, 12, 14, 15, 22])
def test_a_uniform_cylinder_is_uniform_or_refused_with_the_cause(seed):
    scan = random_scan(seed)
    try:
        means = slice_means(scan)
    except ValueError as error:
        assert scan.cuts[int("attenuation map" in str(error))], error
        assert "attenuation map" in str(error) or "grid cuts through activity" in str(error)
    else:
        np.testing.assert_allclose(means, 1, atol=0.03)
