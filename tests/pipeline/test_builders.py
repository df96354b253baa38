"""Every way to build a model expects the same counts, which NumPy works out pair by pair."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import joseph
import numpy as np
import pytest
from quick_compilation import unoptimised  # noqa: F401

import jaxpet as jp
from jaxpet import listmode
from jaxpet.geometry import Events
from jaxpet.physics import terms
from jaxpet.physics.normalisation import PairSums
from jaxpet.pipeline import corrected_model

TOF = jp.TOF(3, 50.0, 40.0)
SCANNER = jp.Scanner.cylinder(
    radius_mm=80,
    crystals_per_ring=32,
    rings=3,
    ring_spacing_mm=8,
    view_offset_deg=3,
    gaps=[0, 8],
    min_distance_mm=135,
    max_ring_difference=1,
)
GEOMETRY = jp.SinogramGeometry(SCANNER, 15, span=3, mash=2, tof=TOF)
GRID = jp.ImageGrid((5, 13, 13), (4.0, 8.0, 8.0))
LINES = GEOMETRY.shape[1:]
RANDOM = np.random.default_rng(0)
BODY = np.broadcast_to(np.hypot(*np.ix_(*GRID.axes_mm()[1:])) < 30, GRID.shape)
IMAGE, MU = np.float32(BODY * RANDOM.uniform(0.5, 1.5, GRID.shape)), np.float32(0.0096 * BODY)
EFFICIENCIES = RANDOM.uniform(0.5, 1.5, (3, 32)).astype(np.float32)
PER_LINE, PER_BIN = (RANDOM.uniform(1, 2, shape).astype(np.float32) for shape in (LINES, GEOMETRY.shape))


def distance(actual, expected):
    return np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected)


def pair_sums(values):
    """Each bin's sum over the pairs that the scanner's rule allows."""
    sums, plane, yx = np.zeros(LINES), GEOMETRY.plane_of_rings(), SCANNER.crystals_mm()[0, :, 1:]
    start, end = GEOMETRY.crystal_pairs()
    live = (
        ~np.isin(start, [0, 8])
        & ~np.isin(end, [0, 8])
        & (np.linalg.norm(yx[start] - yx[end], axis=-1) >= 135)
    )
    for a, b in np.argwhere(np.abs(np.subtract.outer(range(3), range(3))) <= 1):
        sums[plane[a, b]] += (live * values[a, start] * values[b, end]).sum(axis=1)
    return sums


@pytest.fixture(scope="module")
def truth():
    ends = GEOMETRY.endpoints()
    projection, pairs = joseph.project(*ends, GRID, [IMAGE], TOF)[0], pair_sums(np.ones((3, 32)))
    survival = np.exp(-joseph.project(*ends, GRID, [MU])[0])
    return types.SimpleNamespace(**locals())


# Keywords, then the factors and the background of each bin that they stand for.
CORRECTIONS = {
    "none": lambda t: ({}, t.pairs, 0),
    "factor of 1": lambda t: ({"factors": 1.0}, t.pairs, 0),
    "factors": lambda t: ({"factors": PER_LINE}, t.pairs * PER_LINE, 0),
    "efficiencies": lambda t: ({"efficiencies": EFFICIENCIES}, pair_sums(EFFICIENCIES), 0),
    "normalisation": lambda t: ({"normalisation": PER_LINE, "factors": 2.0}, 2 * PER_LINE, 0),
    "term": lambda t: ({"normalisation": PairSums.of(GEOMETRY, EFFICIENCIES)}, pair_sums(EFFICIENCIES), 0),
    "map": lambda t: ({"mu": MU - np.float32(0.001) * ~BODY}, t.pairs * t.survival, 0),
    "number": lambda t: ({"background": 20.0}, t.pairs, 20),
    "line's total": lambda t: ({"background": 60 * PER_LINE}, t.pairs, 20 * PER_LINE),
    "one TOF bin": lambda t: ({"background": 20 * PER_LINE[None]}, t.pairs, 20 * PER_LINE),
    "all TOF bins": lambda t: ({"background": 20 * PER_BIN}, t.pairs, 20 * PER_BIN),
    "sum of terms": lambda t: (
        {"background": 5 * PairSums.of(GEOMETRY, EFFICIENCIES) * PER_BIN + PER_LINE, "mu": MU},
        t.pairs * t.survival,
        5 * pair_sums(EFFICIENCIES) * PER_BIN + PER_LINE,
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * ("term" in name)) for name in CORRECTIONS]
)
def test_every_builder_expects_the_same_counts(name, truth, monkeypatch):
    keywords, factors, background = CORRECTIONS[name](truth)
    expected = np.broadcast_to(factors, LINES)[None] * truth.projection + background
    counts = np.ones(GEOMETRY.shape, np.int32)
    events = listmode.events_from_sinogram(counts, GEOMETRY, jax.random.key(0))
    bins = listmode.bins_of_events(events, GEOMETRY)

    binned = [corrected_model(counts, GEOMETRY, GRID, **keywords)]
    lists = [listmode.Scan(GEOMETRY, GRID, **keywords).model(events)]
    monkeypatch.setattr(terms, "MOST_EXPANDED", 0)
    monkeypatch.setattr(terms, "_BINS_IN_A_BLOCK", 3 * 15 * GEOMETRY.planes)
    lists.append(corrected_model(events, GEOMETRY, GRID, **keywords))
    if name == "sum of terms":
        binned.append(corrected_model(counts, GEOMETRY, GRID, **keywords))
        assert isinstance(binned[-1].factors, terms.Term)
    for model in binned:
        assert distance(model.mean(IMAGE), expected) < 3e-3
    for model in lists:
        assert distance(model.mean(IMAGE), expected.ravel()[bins]) < 3e-3
    for model in binned + lists:
        total = np.vdot(model.sensitivity(), IMAGE) + model.total_background()
        assert total == pytest.approx(expected.sum(), rel=2e-3)


def test_a_term_gives_events_the_values_of_their_bins():
    start, end, tof_bin = np.random.default_rng(3).integers(0, [[96], [96], [3]], (3, 200))
    events = Events(start, end, tof_bin=tof_bin, tof=TOF)
    bins = listmode.bins_of_crystals(GEOMETRY, start, end, tof_bin)
    expected = (bins >= 0) * (pair_sums(EFFICIENCIES) * PER_BIN).ravel()[bins]
    np.testing.assert_allclose(
        (PER_BIN * PairSums.of(GEOMETRY, EFFICIENCIES)).on_events(events, GEOMETRY), expected, 1e-5
    )


def test_randoms_given_as_delayed_counts_or_as_their_mean_are_the_same(truth):
    randoms, counts = 30 * pair_sums(np.ones((3, 32))), np.ones(GEOMETRY.shape)
    for keywords in ({"randoms": randoms}, {"delayed": randoms}, {"randoms": randoms[None] / 3}):
        background = corrected_model(counts, GEOMETRY, GRID, **keywords).mean(0 * IMAGE)
        assert distance(background, np.broadcast_to(randoms / 3, GEOMETRY.shape)) < 1e-3
    model = corrected_model(counts, GEOMETRY, GRID, mu=MU, additive=PER_BIN)
    assert distance(model.background, (truth.pairs * truth.survival)[None] * PER_BIN) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["rings", "odd rings", "table"])
def test_any_scanner_takes_every_correction(kind):
    rng, crystals = np.random.default_rng(1), SCANNER.crystals_mm()
    crystals = {
        "rings": crystals,
        "odd rings": crystals[:, 1:],
        "table": rng.permutation(crystals.reshape(-1, 3)),
    }
    scanner = jp.Scanner.from_crystals(crystals[kind], gaps=[5], min_distance_mm=100)
    positions, live = scanner.crystals_mm().reshape(-1, 3), scanner.live_crystals().ravel()
    start, end = np.triu_indices(len(positions), 1)
    allowed = (
        live[start] & live[end] & (np.linalg.norm((positions[start] - positions[end])[:, 1:], axis=1) >= 100)
    )
    np.testing.assert_array_equal(scanner.in_coincidence(start, end), allowed)
    start, end, efficiency = start[allowed], end[allowed], rng.uniform(0.5, 1.5, len(positions))
    ends = positions[start], positions[end]
    factors = efficiency[start] * efficiency[end] * np.exp(-joseph.project(*ends, GRID, [MU])[0])
    # One delayed event for each pair gives a third of a random in each of its bins.
    expected = factors * joseph.project(*ends, GRID, [IMAGE], TOF)[0] + 1 / 3
    tof_bin = rng.integers(0, 3, len(start))
    prompts = Events(end, start, tof_bin=2 - tof_bin, tof=TOF)
    events = Events.concatenate([dataclasses.replace(prompts, is_prompt=np.zeros(len(start))), prompts])

    model = corrected_model(events, scanner, GRID, mu=MU, efficiencies=efficiency.reshape(scanner.rings, -1))
    assert distance(model.mean(IMAGE), expected[tof_bin, np.arange(len(start))]) < 3e-3
    total = np.vdot(model.sensitivity(), IMAGE) + model.total_background()
    assert total == pytest.approx(expected.sum(), rel=2e-3)
    assert events.counts.shape == model.data_shape


def test_events_without_timing_get_their_whole_lines_background():
    start, end = (points[2, :2, 7] for points in GEOMETRY.endpoints())
    events = jp.Lines(start, end, tof_mm=[0.0, 0.0], tof_fwhm_mm=[40.0, 1e5])
    model = listmode.Scan(GEOMETRY, GRID, normalisation=1.0, background=PER_BIN).model(events)
    assert model.background[0] == pytest.approx(PER_BIN[1, 2, 0, 7] / 50)
    trues = joseph.project(start, end, GRID, [IMAGE])[0, 1]
    odds = model.project(IMAGE)[1] / model.background[1]
    assert odds == pytest.approx(trues / PER_BIN[:, 2, 1, 7].sum(), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("as_events", [False, True], ids=["sinogram", "events"])
def test_a_model_is_differentiable_by_each_term(as_events, truth):
    counts = np.random.default_rng(2).poisson(0.1 * truth.pairs[None] * truth.projection + 0.5)
    events = listmode.events_from_sinogram(counts, GEOMETRY)
    prompts, observed = (events, events.counts) if as_events else (counts, counts)

    def log_likelihood(keywords):
        return corrected_model(prompts, GEOMETRY, GRID, **keywords).log_likelihood(observed, IMAGE)

    at = {"efficiencies": EFFICIENCIES, "mu": MU, "factors": 0.1 * PER_LINE, "randoms": PER_BIN}
    gradient = jax.grad(log_likelihood)(jax.tree.map(jnp.asarray, at))
    # Scaling a term moves the mean by a known amount, and the log-likelihood by that times counts / mean - 1.
    trues = (0.1 * PER_LINE * pair_sums(EFFICIENCIES) * truth.survival)[None] * truth.projection
    slope = counts / (trues + PER_BIN) - 1
    moves = {
        "efficiencies": 2 * trues,
        "mu": np.log(truth.survival)[None] * trues,
        "factors": trues,
        "randoms": PER_BIN,
    }
    for name, move in moves.items():
        assert np.vdot(gradient[name], at[name]) == pytest.approx((slope * move).sum(), rel=1e-2), name


def test_contradictions_are_named():
    counts = np.ones(GEOMETRY.shape)
    timed = Events([1], [17], tof_mm=[3.0], tof_fwhm_mm=[40.0])
    for call, message in [
        (
            lambda: corrected_model(counts, GEOMETRY, GRID, normalisation=1.0, efficiencies=EFFICIENCIES),
            "complete",
        ),
        (lambda: corrected_model(timed, SCANNER, GRID, randoms=1.0), "coincidence_window_ns"),
        (lambda: corrected_model(Events([1], [17], tof_bin=[0]), SCANNER, GRID), "no bins"),
        (lambda: Events([1, 2], [17]), "`end_crystal` has shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_one_number_is_for_each_bin_of_the_geometry_that_is_given():
    """A scanner's bins are its pairs, whose background the events' own time-of-flight bins share."""
    events = Events([1, 2], [17, 18], tof_bin=[1, 1], tof=TOF)
    for geometry, expected in [(SCANNER, 2), (GEOMETRY.with_tof(None), 2), (GEOMETRY, 6)]:
        terms = jp.pipeline.scan_terms(events, geometry, GRID, background=6.0)
        np.testing.assert_allclose(np.asarray(terms.background), expected, rtol=1e-6)
