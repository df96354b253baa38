import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import quad
from scipy.ndimage import map_coordinates
from scipy.stats import norm

import jaxpet as jp
from jaxpet.geometry import Events
from jaxpet.physics import EnergyWindow, fit_tails, scatter_tails, simulate_scatter
from jaxpet.physics.scatter.compton import angular_density, attenuation_gain
from jaxpet.physics.scatter.simulation import STIR_SCALE, scatter_table
from jaxpet.physics.scatter.term import Scatter

# Its crystals and rings are those of the coarse scanner, and so are the ends of the even radial bins.
SCANNER = jp.Scanner.cylinder(radius_mm=300, crystals_per_ring=64, rings=2, ring_spacing_mm=120)
GEOMETRY = jp.SinogramGeometry(SCANNER, radial_bins=17)
GRID = jp.ImageGrid((3, 7, 7), 30.0)
TOF = jp.TOF(bins=12, bin_mm=80.0, fwhm_mm=90.0)


def klein_nishina(cosine, energy=1.0):
    ratio = 1 / (1 + energy * (1 - cosine))
    return ratio**2 * (ratio + 1 / ratio - 1 + cosine**2) / 2


def cross_section(energy):
    return 2 * np.pi * quad(klein_nishina, -1, 1, args=(energy,))[0]


def accepted(energy):
    return np.diff(norm.cdf([430, 610], 511 * energy, 0.145 * 511 * np.sqrt(energy) / 2.35482))[0]


def one_scatterer():
    mu = np.zeros(GRID.shape, np.float32)
    mu[1, 4, 2] = 0.01
    return (
        np.random.default_rng(0).uniform(0, 1, GRID.shape).astype(np.float32) ** 4,
        mu,
        np.array([0, 30, -30]),
    )


def by_quadrature(start, end):
    """The TOF bins of one line, from the integral over where on the two legs a pair is born."""
    activity, mu, point = one_scatterer()
    along, ends, bins = (np.arange(2000) + 0.5) / 2000, np.array([start, end], float), 0
    lengths = np.linalg.norm(ends - point, axis=1)
    directions, outward = (ends - point) / lengths[:, None], ends * [0, 1, 1] / 300

    def steps(image, leg):
        index = (point + along[:, None] * (ends[leg] - point) - GRID.origin_mm) / 30
        return map_coordinates(image, index.T, order=1, mode="grid-constant") * lengths[leg] / 2000

    cosine = -directions[0] @ directions[1]
    energy, edges = 1 / (2 - cosine), (np.arange(13) - 6) * 80
    for leg, sign in ((0, 1), (1, -1)):
        depth = steps(mu, leg).sum() + cross_section(energy) / cross_section(1) * steps(mu, 1 - leg).sum()
        seen_at = sign * ((lengths[leg] - lengths[1 - leg]) / 2 - along * lengths[leg])
        shares = np.diff(norm.cdf(edges[:, None], seen_at, TOF.sigma_mm), axis=0)
        bins = bins + np.exp(-depth) * shares @ steps(activity, leg)
    solid_angles = np.prod((directions * outward).sum(axis=1) / lengths**2)
    line = ends[1] - ends[0]
    unscattered = accepted(1) * -np.prod(outward @ line) / (line @ line) ** 2
    chance = 0.01 * 30**3 * klein_nishina(cosine) / cross_section(1) * accepted(energy)
    return STIR_SCALE * chance * solid_angles * bins / unscattered


@given(cosine=st.floats(-1, 1))
def test_compton_terms_follow_klein_and_nishina(cosine):
    energy, given_cosine = 1 / (2 - cosine), jnp.float32(cosine)
    assert angular_density(given_cosine) == pytest.approx(klein_nishina(cosine) / cross_section(1), rel=1e-5)
    assert attenuation_gain(given_cosine) == pytest.approx(cross_section(energy) / cross_section(1), rel=1e-4)
    assert EnergyWindow().accepted(given_cosine) == pytest.approx(accepted(energy), abs=1e-5)


@pytest.mark.slow
def test_one_scatterer_matches_quadrature_with_and_without_tof():
    activity, mu, _ = one_scatterer()
    start, end = (points[:, ::5, ::4].reshape(-1, 3) for points in GEOMETRY.endpoints())
    expected = np.array([by_quadrature(*line) for line in zip(start, end, strict=True)]).T
    timed = simulate_scatter(activity, mu, GRID, GEOMETRY.with_tof(TOF))[:, :, ::5, ::4].reshape(12, -1)
    plain = simulate_scatter(activity, mu, GRID, GEOMETRY)[:, ::5, ::4].ravel()
    assert np.linalg.norm(timed - expected) < 0.01 * np.linalg.norm(expected)
    assert np.linalg.norm(plain - expected.sum(axis=0)) < 0.01 * np.linalg.norm(plain)


@pytest.mark.slow
def test_narrow_tof_bins_add_up_to_wide_ones_in_views_and_in_events():
    activity, mu, _ = one_scatterer()
    narrow = GEOMETRY.with_tof(jp.TOF(12 * 8, TOF.bin_mm / 8, TOF.fwhm_mm))
    term = Scatter(scatter_table(activity, mu, GRID, narrow, None, GRID), narrow)
    values, wide = np.asarray(term), simulate_scatter(activity, mu, GRID, GEOMETRY.with_tof(TOF))
    assert len(term.table.pairs) < 48
    assert np.linalg.norm(values.reshape(12, 8, *GEOMETRY.shape).sum(axis=1) - wide) < 0.01 * np.linalg.norm(
        wide
    )
    bins = np.append(np.random.default_rng(0).integers(values.size, size=70_000), -1)
    expected = np.pad(values.ravel(), (0, 1))[bins]
    np.testing.assert_allclose(term.on_bins(bins, narrow.shape), expected, 1e-4, 1e-6 * values.max())


@pytest.mark.slow
def test_a_pairs_scatter_does_not_depend_on_how_crystals_are_listed():
    activity, mu, _ = one_scatterer()
    random, positions = np.random.default_rng(0), SCANNER.crystals_mm()
    start, end, tof_bin = random.integers([[128], [128], [12]], size=(3, 500))
    turned = np.append(np.arange(64), 64 + np.roll(np.arange(64), 3)).reshape(2, 64)
    found = []
    for order in (np.arange(128).reshape(2, 64), turned, random.permutation(128)):
        geometry = jp.SinogramGeometry.of_all_pairs(
            jp.Scanner.from_crystals(positions.reshape(-1, 3)[order]), TOF
        )
        term, number = (
            Scatter(scatter_table(activity, mu, GRID, geometry, None, GRID), geometry),
            order.argsort(None),
        )
        events = Events(number[start], number[end], tof_bin=tof_bin, tof=TOF)
        found += [
            term.on_events(events, geometry),
            np.pad(np.ravel(term.expanded()), (0, 1))[jp.listmode.bins_of_events(events, geometry)],
        ]
    np.testing.assert_allclose(found, [found[0]] * 6, 1e-3, 1e-4 * found[0].max())


def test_scatter_matches_stir_with_no_fitted_scale(reference_data):
    folder = reference_data / "stir/f_scatter"
    activity, mu = jp.io.read_image(folder / "emission.hv"), jp.io.read_attenuation(folder / "attenuation.hv")
    stir = jp.io.read_sinogram(folder / "scatter.hs")
    expected = stir.values * activity.grid.voxel_mm[2]
    found = simulate_scatter(activity.values, mu.values, activity.grid, stir.geometry)
    assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)
    assert found.sum() == pytest.approx(expected.sum(), rel=0.05)


@given(scale=st.sampled_from([0, 1e-10, 3, 1e10]))
def test_scatter_is_proportional_to_activity(scale):
    activity, mu, _ = one_scatterer()
    once, scaled = (simulate_scatter(values, mu, GRID, GEOMETRY) for values in (activity, scale * activity))
    np.testing.assert_allclose(scaled, scale * once, atol=1e-5 * scale * once.max())
    assert not simulate_scatter(activity, 0 * mu, GRID, GEOMETRY).any()


@pytest.mark.slow
def test_gradients_match_differences_in_a_batch(float64):
    random = np.random.default_rng(1)
    inputs = (random.uniform(0.5, 1, GRID.shape), random.uniform(0.005, 0.01, GRID.shape), np.float64(430))
    change = [values * random.normal(size=values.shape) for values in inputs]

    def total(activity, mu, low_kev):
        return simulate_scatter(activity, mu, GRID, GEOMETRY, EnergyWindow(low_kev), detail=0.4).sum()

    batch = [np.stack([x - 1e-5 * dx, x, x + 1e-5 * dx]) for x, dx in zip(inputs, change, strict=True)]
    totals, gradients = jax.jit(jax.vmap(jax.value_and_grad(total, (0, 1, 2))))(*batch)
    slope = sum(np.vdot(gradient[1], dx) for gradient, dx in zip(gradients, change, strict=True))
    assert totals.dtype == np.float64
    assert slope == pytest.approx(float(totals[2] - totals[0]) / 2e-5, rel=1e-5)


def test_tails_keep_their_distance_from_a_body_that_a_short_and_tight_map_shows():
    grid, geometry = (
        jp.ImageGrid((1, 31, 31), (40.0, 4.0, 4.0)),
        jp.SinogramGeometry(SCANNER, 61, arc_bin_mm=4),
    )
    _, y, x = np.ix_(*grid.axes_mm())
    tails = np.asarray(
        scatter_tails(np.where(np.hypot(y, x) + np.zeros((1, 1, 1)) < 60, 0.01, 1e-4), grid, geometry)
    )
    offset_mm = 4 * np.abs(np.arange(61) - 30)
    assert not tails[..., offset_mm < 66].any()
    assert tails[..., offset_mm > 78].all()


def test_the_tail_fit_follows_z_and_ignores_the_body_and_dead_bins():
    geometry = GEOMETRY.with_tof(TOF)
    scatter = np.random.default_rng(0).uniform(500, 1000, geometry.shape)
    scatter[:, :, 3] = 0
    tails = np.broadcast_to(np.abs(np.arange(17) - 8) > 4, GEOMETRY.shape)
    scale = 1.3 + np.mean(GEOMETRY.axial_endpoints(), axis=0) / 200
    prompts = np.where(scatter > 0, scale[:, None, None] * scatter + 20 + 9000 * ~tails, 0)
    apart, pooled = (
        fit_tails(scatter, prompts, geometry, tails, randoms=20, smooth_mm=mm) for mm in (20, 1e4)
    )
    np.testing.assert_allclose(apart, scale, rtol=1e-3)
    np.testing.assert_allclose(pooled, scale.mean(), rtol=1e-3)
    assert not fit_tails(scatter, 0 * prompts, geometry, tails, randoms=20).any()
    with pytest.raises(ValueError, match="tails hold no simulated scatter"):
        fit_tails(scatter, prompts, geometry, np.zeros_like(tails))


def test_bad_input_is_named():
    activity, mu, _ = one_scatterer()
    oval = jp.Scanner.from_crystals(SCANNER.crystals_mm() * [1, 0.5, 1])
    with pytest.raises(ValueError, match="close to a cylinder"):
        simulate_scatter(activity, mu, GRID, jp.SinogramGeometry(oval))
    with pytest.raises(ValueError, match="`mu` lies outside the scanner"):
        simulate_scatter(activity, mu, GRID, GEOMETRY, mu_grid=jp.ImageGrid(GRID.shape, 30, (900, 0, 0)))
    with pytest.raises(ValueError, match="`mu` is negative"):
        simulate_scatter(activity, -mu, GRID, GEOMETRY)
    with pytest.raises(ValueError, match="3D ImageGrid"):
        simulate_scatter(activity[0], mu[0], jp.ImageGrid((7, 7), 30), GEOMETRY)
    with pytest.raises(ValueError, match="must hold 511 keV"):
        EnergyWindow(0.43, 0.61)
    with pytest.raises(ValueError, match=r"0\.145 for"):
        EnergyWindow(resolution=14.5)
