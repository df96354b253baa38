import types

import numpy as np
import pytest

import jaxpet as jp
from jaxpet import physics
from jaxpet.pipeline import corrected_model

SCANNER = jp.Scanner.cylinder(radius_mm=300, crystals_per_ring=96, rings=3, ring_spacing_mm=40)
GEOMETRY = jp.SinogramGeometry(SCANNER, radial_bins=41, span=3, mash=2, max_ring_difference=1)
GRID = jp.ImageGrid((5, 15, 15), 20.0)
CALIBRATION = physics.Calibration(1e-4, duration_s=60.0, half_life_s=122.0, start_s=30.0)


@pytest.fixture(scope="module")
def scan():
    _, y, x = np.ix_(*GRID.axes_mm())
    radius = np.broadcast_to(np.hypot(y, x - 10), GRID.shape)
    activity, mu = np.float32(5000) * (radius < 100), np.float32(0.0096) * (radius < 100)
    crystals = np.random.default_rng(0).uniform(0.7, 1.3, (3, 96))
    projector, pairs = jp.projector(GEOMETRY, GRID), physics.pairs_per_bin(GEOMETRY, crystals)
    normalisation = CALIBRATION.counts_per_unit * pairs
    trues = normalisation * jp.attenuation_factors(projector, mu) * projector(activity)
    scatter, randoms = normalisation * physics.simulate_scatter(activity, mu, GRID, GEOMETRY), 100 * pairs
    return types.SimpleNamespace(**locals())


@pytest.mark.slow
def test_all_corrections_give_the_concentration(scan):
    prompts = np.random.default_rng(1).poisson(scan.trues + 1.3 * scan.scatter + scan.randoms)
    model = corrected_model(
        prompts,
        GEOMETRY,
        GRID,
        mu=scan.mu,
        efficiencies=scan.crystals,
        delayed=np.random.default_rng(2).poisson(scan.randoms),
        calibration=CALIBRATION,
        scatter=physics.EnergyWindow(),
    )
    image = jp.osem(model, prompts, subsets=4, iterations=10).image
    assert scan.scatter.sum() > 0.15 * scan.trues.sum()
    assert image[scan.radius < 70].mean() == pytest.approx(5000, rel=0.02)


@pytest.mark.slow
def test_events_and_their_histogram_give_the_same_image(scan):
    tof, rng = jp.TOF(7, 70.0, 80.0), np.random.default_rng(3)
    geometry = jp.SinogramGeometry(SCANNER, radial_bins=41, tof=tof)
    pairs = physics.pairs_per_bin(geometry, scan.crystals)[None]
    survival = jp.attenuation_factors(jp.projector(geometry.with_tof(None), GRID), scan.mu)[None]
    trues = survival * jp.projector(geometry, GRID)(scan.activity)
    mean = 1e-4 * pairs * (trues + physics.simulate_scatter(scan.activity, scan.mu, GRID, geometry))
    randoms = np.broadcast_to(0.4 * pairs, geometry.shape)
    counts = rng.poisson([randoms, mean + randoms])
    is_prompt, tof_bin, plane, view, radial = np.argwhere(counts).repeat(counts[counts > 0], axis=0).T
    rings, crystals = np.int32(geometry.ring_pairs())[:, plane], np.array(geometry.crystal_pairs())
    ends, is_reversed = 96 * rings + crystals[:, view, 0, radial], rng.random(len(plane)) < 0.5
    ends, tof_bin = np.where(is_reversed, ends[::-1], ends), np.where(is_reversed, 6 - tof_bin, tof_bin)
    events = jp.Events(*ends, is_prompt, tof_bin, tof=tof)
    np.testing.assert_array_equal(jp.listmode.histogram(events.prompts, geometry), counts[1])

    keywords = {
        "mu": scan.mu,
        "efficiencies": scan.crystals,
        "factors": 1e-4,
        "scatter": physics.EnergyWindow(),
    }
    binned = jp.mlem(
        corrected_model(counts[1], geometry, GRID, delayed=counts[0], **keywords), counts[1], 20
    ).image
    listed = jp.mlem(corrected_model(events, geometry, GRID, **keywords), events.counts, 20).image
    assert np.linalg.norm(listed - binned) < 1e-2 * np.linalg.norm(binned)
    assert listed[scan.radius < 70].mean() == pytest.approx(5000, rel=0.03)


def test_by_default_the_factors_count_the_pairs():
    prompts = np.ones(GEOMETRY.shape)
    np.testing.assert_array_equal(corrected_model(prompts, GEOMETRY, GRID).factors[:2, 0, 0], [2, 4])


def test_contradictions_are_named():
    prompts = np.ones(GEOMETRY.shape)
    with pytest.raises(ValueError, match="not both"):
        corrected_model(prompts, GEOMETRY, GRID, delayed=prompts, randoms=1.0)
    with pytest.raises(ValueError, match="need an attenuation map"):
        corrected_model(prompts, GEOMETRY, GRID, scatter=physics.EnergyWindow())
    with pytest.raises(TypeError, match="EnergyWindow"):
        corrected_model(prompts, GEOMETRY, GRID, scatter=True)
