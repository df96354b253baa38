"""Models and simulations of lists, against the binned model and an independent NumPy projector."""

import jax
import joseph
import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import jaxpet as jp
from jaxpet import listmode
from jaxpet.geometry import Events
from jaxpet.physics import terms
from jaxpet.physics.normalisation import PairSums
from jaxpet.solvers.result import UnexplainedCountsWarning

KEY = jax.random.key(0)
# The bins are too few to cover the image, so the sensitivity must allow for their range.
TOF = jp.TOF(3, 14.0, 20.0)
FLAT, SOLID = jp.ImageGrid((12, 12), 5.0), jp.ImageGrid((4, 10, 10), 6.0)
SCANNER = jp.Scanner.cylinder(
    radius_mm=60, crystals_per_ring=32, rings=3, ring_spacing_mm=8, view_offset_deg=3
)
PARALLEL = jp.ParallelBeam(10, 15, 4.0, view_offset_deg=3)
MERGED = jp.SinogramGeometry(SCANNER, 13, span=3, mash=2)


def activity(grid):
    return np.random.default_rng(0).uniform(0.5, 1.5, grid.shape).astype(np.float32)


def distance(actual, expected):
    return np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("tof", [None, TOF], ids=["plain", "tof"])
@pytest.mark.parametrize(("lines", "grid"), [(PARALLEL, FLAT), (MERGED, SOLID)], ids=["2d", "3d"])
@pytest.mark.slow
def test_list_mode_em_equals_sinogram_em(lines, grid, tof):
    geometry, rng, mu = lines.with_tof(tof), np.random.default_rng(1), 0.01 * activity(grid)
    factors, background = rng.uniform(0.1, 0.2, lines.shape), rng.uniform(0, 1, geometry.shape[-1])
    survival = np.exp(-joseph.project(*lines.endpoints(), grid, [mu])[0])
    voxels = np.eye(mu.size).reshape(-1, *grid.shape)
    blurred = gaussian_filter(
        voxels, 6.0 / 2.35482 / grid.voxel_mm[0], mode="constant", axes=range(-grid.ndim, 0)
    )
    if grid.ndim == 3:
        # A body goes on beyond the end slices, so along z the blur is a mean.
        blurred /= gaussian_filter(np.ones(grid.shape), 1 / 2.35482, mode="constant", axes=0)
    matrix = (joseph.project(*lines.endpoints(), grid, blurred, tof) * factors * survival).reshape(
        mu.size, -1
    )
    randoms = np.broadcast_to(background / (tof.bins if tof else 1), geometry.shape).ravel()
    counts = rng.poisson(activity(grid).ravel() @ matrix + randoms)

    events = listmode.events_from_sinogram(counts.reshape(geometry.shape), geometry, KEY).padded()
    model = listmode.model(
        events, geometry, grid, normalisation=factors, mu=mu, background=background, fwhm_mm=6.0
    )
    result = jp.mlem(model, events.counts, 10)

    inside = np.broadcast_to(jp.projector(geometry, grid).field_of_view(), grid.shape).ravel()
    image = inside * counts.sum() / matrix[inside].sum()
    for _ in range(10):
        image *= matrix @ (counts / (image @ matrix + randoms)) / matrix.sum(axis=1)
    mean = image @ matrix + randoms
    # Only lines in a plane, without time of flight, are projected with no approximation.
    assert distance(result.image.ravel(), image) < (1e-5 if grid.ndim == 2 and tof is None else 6e-3)
    assert result.history[-1] == pytest.approx(counts @ np.log(mean) - mean.sum(), abs=1e-3 * counts.sum())


@pytest.mark.parametrize("tof", [None, TOF], ids=["plain", "tof"])
def test_events_between_crystals_expect_what_their_merged_bins_do(tof):
    rng, geometry, image = np.random.default_rng(4), MERGED.with_tof(tof), activity(SOLID)
    events = SCANNER.lines(*rng.integers(0, 96, (2, 300)), tof, tof and rng.integers(0, 3, 300)).padded()
    bins = listmode.bins_of_events(events, geometry)
    expected = joseph.project(*geometry.endpoints(), SOLID, [image], tof)[0].ravel()[bins] * (bins >= 0)
    assert distance(listmode.model(events, geometry, SOLID, normalisation=1.0).mean(image), expected) < 1e-3


def test_by_default_a_sinogram_counts_its_crystal_pairs():
    start, end = np.triu_indices(96, 1)
    pairs = listmode.histogram(SCANNER.lines(start, end), MERGED)
    expected = (pairs * joseph.project(*MERGED.endpoints(), SOLID, [activity(SOLID)])[0]).sum()
    assert np.vdot(listmode.Scan(MERGED, SOLID).sensitivity, activity(SOLID)) == pytest.approx(expected, 1e-3)


@pytest.mark.parametrize("is_table", [False, True], ids=["rings", "table"])
def test_a_scanner_covers_every_pair_once(is_table, monkeypatch):
    monkeypatch.setattr(terms, "_BINS_IN_A_BLOCK", 2048)
    rng, crystals, image = np.random.default_rng(2), SCANNER.crystals_mm().reshape(-1, 3), activity(SOLID)
    crystals = rng.permutation(crystals)[:95] + rng.uniform(-1, 1, (95, 3)) if is_table else crystals
    scanner = jp.Scanner.from_crystals(crystals) if is_table else SCANNER
    efficiency = rng.uniform(0.5, 1.5, len(crystals))
    start, end = np.triu_indices(len(crystals), 1)
    integrals = joseph.project(crystals[start], crystals[end], SOLID, [image])[0]
    factors = 3 * efficiency[start] * efficiency[end] * np.exp(-0.01 * integrals)

    keywords = {"factors": 3.0, "efficiencies": efficiency.reshape(scanner.rings, -1), "mu": 0.01 * image}
    scan = listmode.Scan(scanner, SOLID, **keywords)
    model = scan.model(scanner.lines(end[:2048], start[:2048]))
    assert np.vdot(model.sensitivity(), image) == pytest.approx(factors @ integrals, 1e-3)
    # Rings go through the sinogram projector, as a histogram does, and it has no lines along the axis.
    has_bin = is_table | (start % 32 != end % 32)
    np.testing.assert_allclose(model.factors, (has_bin * factors)[:2048], rtol=1e-4 if is_table else 2e-3)
    assert abs(len(scan.simulate(KEY, image, trues=4e4)) - 4e4) < 4 * 200


def test_simulated_events_are_shuffled_poisson_counts(monkeypatch):
    monkeypatch.setattr(terms, "_BINS_IN_A_BLOCK", 300)
    geometry, image = PARALLEL.with_tof(TOF), activity(FLAT)
    factors = np.random.default_rng(3).uniform(1, 2, PARALLEL.shape)
    mean = factors[None] * joseph.project(*geometry.endpoints(), FLAT, [image], TOF)[0] + 5
    events = listmode.simulate(KEY, image, geometry, FLAT, factors=factors, background=5.0)
    scores = (listmode.histogram(events, geometry) - mean) / np.sqrt(mean)
    assert abs(scores.mean()) < 4 / np.sqrt(mean.size)
    assert abs(scores.var() - 1) < 4 * np.sqrt(2 / mean.size)
    assert (np.diff(listmode.bins_of_events(events, geometry)) < 0).mean() > 0.45


def test_background_is_shared_between_finer_tof_bins_or_taken_per_mm():
    start, end = (points[0, 7:8] for points in PARALLEL.endpoints())
    scan = listmode.Scan(PARALLEL, FLAT, tof=TOF, background=6.0)
    assert scan.terms(jp.Lines(start, end, TOF, [2]))["background"] == pytest.approx(2)
    assert scan.model(jp.Lines(start, end, TOF, tof_mm=[1.0])).background == pytest.approx(6 / 42)


def test_lists_of_any_length_share_one_compiled_reconstruction():
    scan, traces = listmode.Scan(PARALLEL, FLAT), []

    def reconstruct(events):
        traces.append(None)
        model = jp.ListModeModel(jp.projector(events, FLAT), scan.sensitivity)
        return jp.osem(model, events.counts, subsets=1, iterations=2)

    events, batched = scan.simulate(KEY, activity(FLAT), trues=300), jax.jit(jax.vmap(reconstruct))
    for lengths in ([200, 0, 37], [5, 256, 130]):
        result = batched(jp.Lines.stack([events[:length] for length in lengths]))
        # EM keeps the expected counts equal to the number of events.
        np.testing.assert_allclose(np.tensordot(result.image, scan.sensitivity, 2), lengths, rtol=1e-4)
        assert (result.status == jp.Status.OK).all()
    assert len(traces) == 1


def test_the_model_of_a_list_of_a_new_length_compiles_nothing(caplog):
    geometry = MERGED.with_tof(TOF)
    scan = listmode.Scan(geometry, SOLID, mu=0.01 * activity(SOLID), background=PairSums.of(geometry))
    start, end, tof_bin = np.random.default_rng(5).integers(0, [[96], [96], [3]], (3, 400))
    events = Events(start, end, tof_bin=tof_bin, tof=TOF)
    scan.model(events)
    with jax.log_compiles():
        for some in (events[:301], events[:333].lines(SCANNER)):
            assert scan.model(some).data_shape == some.counts.shape
    assert "Compiling" not in caplog.text


def test_subsets_follow_the_order_of_the_projector_and_keep_each_events_terms():
    events = listmode.simulate(KEY, activity(FLAT), PARALLEL, FLAT, trues=300)[:256]
    model = jp.ListModeModel(jp.projector(events, FLAT), np.ones(FLAT.shape), np.arange(256.0), 1.0)
    taken = np.array([model.subset_of(np.arange(256, dtype=np.int32), q, 4) for q in range(4)])
    np.testing.assert_array_equal(taken.T.ravel(), model.operator.view_at(np.arange(256)))
    expected = np.arange(256) * joseph.project(events.start, events.end, FLAT, [activity(FLAT)])[0] + 1
    np.testing.assert_allclose(model.subset(1, 4).mean(activity(FLAT)), expected[taken[1]], rtol=1e-4)


def test_no_events_or_events_that_miss_give_an_empty_image():
    scan, missing = listmode.Scan(PARALLEL, FLAT), jp.Lines([[50.0, -99.0]], [[50.0, 99.0]])
    assert not jp.mlem(scan.model(missing[:0]), missing[:0].counts, 2).image.any()
    with pytest.warns(UnexplainedCountsWarning):
        result = jp.mlem(scan.model(missing), missing.counts, 2)
    assert not result.image.any()
    assert np.isfinite(result.history).all()


def test_bad_input_is_refused():
    ends, image = ([[0.0, -99.0]], [[0.0, 99.0]]), activity(FLAT)
    scan, timed = listmode.Scan(PARALLEL, FLAT, background=1.0), PARALLEL.with_tof(TOF)
    for call, message in [
        (lambda: scan.model(jp.Lines(*ends, TOF, [0])), "tof=events.tof"),
        (lambda: scan.model(jp.Lines(*ends, TOF, tof_mm=[0.0])), "unbounded"),
        (lambda: listmode.model(jp.Lines(*ends), timed, FLAT), "no time of flight"),
        (lambda: listmode.model(jp.Lines(*ends), SCANNER, SOLID), "events are 2D"),
        (lambda: listmode.Scan(timed, FLAT, factors=np.ones(timed.shape)), "`factors` has shape"),
        (lambda: listmode.Scan(PARALLEL, FLAT, efficiencies=np.ones(3)), "do not belong to crystal pairs"),
        (lambda: scan.simulate(KEY, -image), "`image` is negative"),
        (lambda: scan.simulate(KEY, 0 * image, trues=10), "gives no counts"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
