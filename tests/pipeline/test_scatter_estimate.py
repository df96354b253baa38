import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxpet as jp
from jaxpet import physics
from jaxpet.geometry import Events
from jaxpet.pipeline import ScatterScaleWarning, estimate_scatter

SCANNER = jp.Scanner.cylinder(radius_mm=300, crystals_per_ring=96, rings=2, ring_spacing_mm=30)
GEOMETRY = jp.SinogramGeometry(SCANNER, radial_bins=45)
GRID = jp.ImageGrid((3, 41, 41), (15.0, 10.0, 10.0))
NORMALISATION = np.random.default_rng(0).uniform(50, 150, GEOMETRY.shape).astype(np.float32)
RANDOMS = 100.0


def disc(radius_mm, x_mm=0.0):
    _, y, x = np.ix_(*GRID.axes_mm())
    return np.broadcast_to(np.hypot(y, x - x_mm) < radius_mm, GRID.shape).astype(np.float32)


def trues_and_scatter(activity, body, geometry=GEOMETRY, normalisation=NORMALISATION):
    mu = 0.0096 * body
    survival = np.asarray(jp.attenuation_factors(jp.projector(geometry.with_tof(None), GRID), mu))
    trues = survival * np.asarray(jp.projector(geometry, GRID)(activity))
    return normalisation * trues, normalisation * np.asarray(
        physics.simulate_scatter(activity, mu, GRID, geometry)
    )


def estimate(prompts, body, geometry=GEOMETRY, **keywords):
    keywords = {"normalisation": NORMALISATION, "randoms": RANDOMS} | keywords
    return estimate_scatter(prompts, geometry, GRID, 0.0096 * body, **keywords)


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


BODIES = {
    "uniform": (disc(100), disc(100)),
    "central": (disc(50), disc(100)),
    "central with a faint background": (disc(50) + 0.01 * disc(100), disc(100)),
    "thin tails": (disc(175), disc(175)),
    "beside a source in air": (disc(100) + 2 * disc(12, 160), disc(100)),
}


@pytest.mark.parametrize("excess", [1.0, 1.4])
@pytest.mark.parametrize("name", BODIES)
def test_the_fit_finds_the_scatter(name, excess):
    trues, scatter = trues_and_scatter(*BODIES[name])
    scatter = excess * scatter
    found = estimate(np.random.default_rng(1).poisson(trues + scatter + RANDOMS), BODIES[name][1])
    assert error(found.scatter, scatter) < 0.05
    assert found.fraction == pytest.approx(scatter.sum() / (trues + scatter).sum(), rel=0.05)


@settings(max_examples=5)
@given(
    radius_mm=st.floats(70, 160), active=st.floats(0.2, 1), shift=st.floats(0, 1), excess=st.floats(0.8, 1.5)
)
def test_the_fit_finds_the_scatter_of_any_rod_in_any_cylinder(radius_mm, active, shift, excess):
    body = disc(radius_mm)
    trues, scatter = trues_and_scatter(disc(active * radius_mm, shift * (1 - active) * radius_mm), body)
    found = estimate(10 * (trues + excess * scatter) + RANDOMS, body, normalisation=10 * NORMALISATION)
    assert found.scatter.sum() == pytest.approx(10 * excess * scatter.sum(), rel=0.05)
    np.testing.assert_allclose(found.scale, excess, rtol=0.06)


@pytest.mark.parametrize(("radius_mm", "tail_fit"), [(100, False), (205, True)])
def test_without_a_fit_or_without_tails_the_simulation_stands(radius_mm, tail_fit):
    trues, scatter = trues_and_scatter(disc(radius_mm), disc(radius_mm))
    assert (
        error(estimate(trues + scatter + RANDOMS, disc(radius_mm), tail_fit=tail_fit).scatter, scatter) < 0.05
    )


def test_arms_that_the_map_lacks_are_not_taken_for_scatter():
    torso, arms = disc(110), disc(30, 150) + disc(30, -150)
    trues, scatter = trues_and_scatter(torso + 0.5 * arms, torso + arms)
    # The map's missing matter scatters too, so the shape cannot be right.
    assert estimate(trues + scatter + RANDOMS, torso).scatter.sum() == pytest.approx(scatter.sum(), rel=0.1)


def test_a_source_in_air_and_an_empty_scan_have_no_scatter():
    trues, _ = trues_and_scatter(disc(20), disc(0))
    for prompts, body in ((trues + RANDOMS, disc(0)), (0 * trues, disc(100))):
        found = estimate(prompts, body)
        assert not found.scatter.any()
        assert found.fraction == 0


def test_an_odd_scale_is_a_warning_and_one_beyond_belief_an_error():
    trues, scatter = trues_and_scatter(disc(100), disc(100))
    with pytest.warns(ScatterScaleWarning, match=r"holds 0\.4"):
        estimate(trues + 0.45 * scatter + RANDOMS, disc(100))
    for prompts in (trues + RANDOMS, trues + scatter + 5 * RANDOMS):
        with pytest.raises(ValueError, match="Check the randoms"):
            estimate(prompts, disc(100))


@pytest.mark.slow
def test_events_of_a_table_of_crystals_get_the_scatter_of_their_histogram_in_a_short_tof_window():
    tof, random = jp.TOF(5, 50.0, 90.0), np.random.default_rng(0)
    table = jp.Scanner.from_crystals(random.permutation(SCANNER.crystals_mm().reshape(-1, 3)))
    geometry = jp.SinogramGeometry.of_all_pairs(dataclasses.replace(table, min_distance_mm=300), tof)
    pairs, body = np.asarray(physics.pairs_per_bin(geometry)), disc(100, 30)
    trues, scatter = trues_and_scatter(body + 3 * disc(30, 80), body, geometry, 3 * pairs)
    counts = random.poisson(trues + 1.3 * scatter)
    tof_bin, _, view, radial = np.unravel_index(np.arange(counts.size).repeat(counts.ravel()), counts.shape)
    start, end = (crystal[view, 0, radial] for crystal in geometry.crystal_pairs())
    events = Events(start, end, tof_bin=tof_bin, tof=tof)
    binned, listed = (
        estimate(each, body, geometry, normalisation=3 * pairs, randoms=0) for each in (counts, events)
    )
    assert error(binned.scatter, 1.3 * scatter) < 0.05
    np.testing.assert_allclose(listed.scatter, binned.scatter, 1e-4, 1e-6)


@pytest.mark.slow
def test_the_gradient_of_the_estimate_matches_differences():
    trues, scatter = trues_and_scatter(disc(100), disc(100))

    def fraction(excess):
        return estimate(trues + excess * scatter + RANDOMS, disc(100), rounds=1).fraction

    assert float(jax.grad(fraction)(1.2)) == pytest.approx(
        float(fraction(1.21) - fraction(1.19)) / 0.02, rel=0.02
    )
