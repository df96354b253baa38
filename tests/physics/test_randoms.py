import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxpet as jp
from jaxpet.geometry import Events
from jaxpet.physics import pairs_per_bin, randoms_from_delayed, randoms_from_singles
from jaxpet.physics.randoms import fitted_randoms, singles_randoms
from jaxpet.pipeline import corrected_model

SCANNER = jp.Scanner.cylinder(radius_mm=100, crystals_per_ring=24, rings=5, ring_spacing_mm=5)
LAYOUT = {"radial_bins": 14, "span": 3, "mash": 2, "max_ring_difference": 3}
MERGED = jp.SinogramGeometry(SCANNER, **LAYOUT)
TOF = jp.TOF.from_picoseconds(3, 1000, 500)


def uneven(seed):
    return np.random.default_rng(seed).uniform(0.6, 1.4, (5, 24)).astype(np.float32)


@given(seed=st.integers(0, 999))
def test_randoms_keep_their_total_and_lose_most_noise(seed):
    mean = 5 * pairs_per_bin(MERGED, uneven(seed))
    delayed = np.random.default_rng(seed).poisson(mean)
    randoms = randoms_from_delayed(delayed, MERGED)
    assert randoms.sum() == pytest.approx(delayed.sum(), rel=1e-5)
    assert np.linalg.norm(randoms - mean) < 0.4 * np.linalg.norm(delayed - mean)


def test_sparse_delayed_events_leave_no_bin_at_zero():
    delayed = np.zeros(MERGED.shape, np.int16)
    assert not randoms_from_delayed(delayed, MERGED).any()
    delayed[3, 2, 5] = 1
    assert randoms_from_delayed(delayed, MERGED).min() > 0


@pytest.mark.slow
def test_the_gradient_of_the_total_randoms_is_one():
    delayed = jnp.asarray(np.random.default_rng(0).poisson(0.05, MERGED.shape), float)
    gradient = jax.jit(jax.grad(lambda counts: randoms_from_delayed(counts, MERGED, iterations=2).sum()))
    np.testing.assert_allclose(gradient(delayed), 1, atol=1e-3)


def test_randoms_from_decaying_singles_are_the_integral_of_their_rate():
    time = (np.arange(1000) + 0.5) * 0.3
    rate = 2 ** (-time / 100)
    singles = 1e4 * uneven(1)
    expected = 6e-9 * 0.3 * (rate**2).sum() * pairs_per_bin(MERGED, singles)
    found = randoms_from_singles(singles * rate.mean(), MERGED, window_ns=6, duration_s=300, half_life_s=100)
    np.testing.assert_allclose(found, expected, 1e-4)


@pytest.mark.parametrize(
    ("window_ns", "shares"),
    [(None, [1 / 3]), (3, [1 / 3]), (2.99, [1 / 3]), (5, [0.2]), (2, [0.25, 0.5, 0.25])],
)
def test_a_tof_bin_gets_its_share_of_the_window(window_ns, shares):
    geometry = jp.SinogramGeometry(
        dataclasses.replace(SCANNER, coincidence_window_ns=window_ns), **LAYOUT, tof=TOF
    )
    singles, grid = np.full((5, 24), 1e4), jp.ImageGrid((3, 9, 9), 20.0)
    lines = 0.1 * (window_ns or 3) * np.asarray(pairs_per_bin(MERGED))
    expected = np.reshape(shares, (-1, 1, 1, 1)) * lines
    prompts = np.broadcast_to(expected, geometry.shape)
    found = [
        randoms_from_singles(singles, geometry, window_ns=None if window_ns else 3, duration_s=1),
        randoms_from_delayed(lines, geometry),
        randoms_from_delayed(prompts, geometry),
        corrected_model(prompts, geometry, grid, delayed=lines).background,
        corrected_model(prompts, geometry, grid, randoms=lines).background,
    ]
    for randoms in found:
        np.testing.assert_allclose(randoms, expected, 1e-4, strict=False)
        assert randoms.shape == expected.shape


def test_lines_whose_factors_are_zero_get_no_randoms_and_dilute_none():
    factors = np.random.default_rng(0).uniform(-0.5, 1, MERGED.shape).clip(0)
    expected = (factors > 0) * 1e3 * pairs_per_bin(MERGED, uneven(2))
    found = randoms_from_delayed(expected, MERGED, factors=factors, iterations=300)
    np.testing.assert_allclose(found, expected, 0.01)
    found = randoms_from_singles(1e6 * uneven(2), MERGED, window_ns=1, duration_s=1, factors=factors)
    np.testing.assert_allclose(found, expected, 1e-5)


@pytest.mark.parametrize("is_table", [False, True])
def test_delayed_events_give_each_live_pair_its_randoms(is_table):
    positions, random = SCANNER.crystals_mm(), np.random.default_rng(3)
    positions = random.permutation(positions.reshape(-1, 3)) if is_table else positions
    scanner = jp.Scanner.from_crystals(positions, min_distance_mm=120, coincidence_window_ns=6)
    geometry, singles = jp.SinogramGeometry.of_all_pairs(scanner, TOF), uneven(4).ravel()

    start, end = np.triu_indices(120, 1)
    yx = positions.reshape(-1, 3)[:, 1:]
    mean = 60 * singles[start] * singles[end] * (np.linalg.norm(yx[start] - yx[end], axis=1) >= 120)
    pair = np.arange(len(mean)).repeat(random.poisson(mean))
    timed = Events(start[pair], end[pair], tof=TOF, tof_mm=random.uniform(-3, 3, len(pair)) * TOF.bin_mm)
    each_pair = Events(start, end, tof=TOF, tof_bin=start % 3)
    for delayed in (timed, timed.without_tof()):
        found = fitted_randoms(delayed, geometry).on_events(each_pair, geometry)
        np.testing.assert_allclose(found, mean / 6, 0.15)
        assert found.sum() == pytest.approx(mean.sum() / 6, rel=0.01)
    rates = 1e5 * singles.reshape(scanner.rings, -1)
    np.testing.assert_allclose(
        singles_randoms(rates, geometry, duration_s=1).on_events(each_pair, geometry), mean / 6, 1e-5
    )


@pytest.mark.parametrize("has_dead_lines", [False, True])
def test_delayed_events_and_their_histogram_give_the_same_randoms(has_dead_lines):
    scanner, random = dataclasses.replace(SCANNER, gaps=(0, 8), min_distance_mm=150), np.random.default_rng(5)
    geometry, live = jp.SinogramGeometry(scanner, 14, max_ring_difference=3), uneven(6) > 0.65
    events = Events(*random.choice(120, (2, 5000), p=uneven(7).ravel() / uneven(7).sum()))
    factors = pairs_per_bin(geometry) * (random.random(geometry.shape) > 0.2 * has_dead_lines)
    listed, binned = (
        randoms_from_delayed(delayed, geometry, live=live, factors=factors)
        for delayed in (events, jp.listmode.histogram(events, geometry))
    )
    np.testing.assert_allclose(listed, binned, 1e-4)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="`delayed` is negative"):
        randoms_from_delayed(-np.ones(MERGED.shape), MERGED)
    with pytest.raises(ValueError, match="states no coincidence window"):
        randoms_from_singles(uneven(0), MERGED, duration_s=1)
    late = Events(np.full(50, 0), np.full(50, 12), tof=TOF, tof_mm=np.full(50, 15e3))
    with pytest.raises(ValueError, match="do not include the delay"):
        randoms_from_delayed(late, MERGED.with_tof(TOF))
