import contextlib
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.special
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from quick_compilation import unoptimised  # noqa: F401

import jaxpet as jp
from jaxpet.models import Model
from jaxpet.solvers import MaxEntWarning, Regime, Status, UnexplainedCountsWarning, maxent
from jaxpet.solvers.checkpoint import CheckpointFile
from jaxpet.solvers.maximum_entropy import (
    Point,
    Problem,
    dual,
    expected_deviance,
    lagrangian,
    on_edge,
    optimality,
    relative_entropy,
)

# The shape of the first reference problem, so that one compilation serves most tests.
BINS, VOXELS = 24, 64
UNIFORM = np.ones(VOXELS, np.float32)


def scan(seed, total=2000.0, background=0.0, used=VOXELS, peak=1.0):
    """A sparse matrix with unequal columns, its background, noisy counts and a measure."""
    random = np.random.default_rng(seed)
    matrix = (
        random.random((BINS, VOXELS)) * (random.random((BINS, VOXELS)) < 0.3) * random.uniform(0.3, 1, VOXELS)
    )
    matrix[:, used:] = 0
    trues = matrix @ random.gamma(peak, size=VOXELS)
    r = np.full(BINS, background * total / BINS)
    counts = random.poisson(trues * total / trues.sum() + r)
    return [a.astype(np.float32) for a in (matrix, r, counts, random.uniform(0.2, 1, VOXELS))]


def model_of(matrix, background=None):
    return jp.EmissionModel(
        jp.MatrixOperator(matrix),
        background=np.zeros(len(matrix), np.float32) if background is None else background,
    )


def quietly(*arguments, **options):
    with warnings.catch_warnings(action="ignore", category=MaxEntWarning):
        return maxent(*arguments, **options)


def distance(image, reference):
    return np.linalg.norm(image - reference) / np.linalg.norm(reference)


def deviance_of(counts, mean, sigma=None):
    return (
        2 * scipy.special.kl_div(counts, mean).sum()
        if sigma is None
        else (((counts - mean) / sigma) ** 2).sum()
    )


def solve_conditions(matrix, r, counts, measure, bound, result, sigma=None):
    """The image that meets the optimality conditions, found by SciPy in float64. They have one solution."""
    seen = matrix.any(axis=0)
    matrix, counts, measure = matrix[:, seen].astype(float), counts.astype(float), measure[seen]
    start = np.asarray(result.image, float)[seen]

    def conditions(unknown):
        image, multiplier = np.exp(unknown[:-1]), np.exp(unknown[-1])
        mean = matrix @ image + r
        score = (counts - mean) / (np.maximum(mean, 1e-300) if sigma is None else sigma**2)
        logs = unknown[:-1] - np.log(measure)
        stationary = logs - image @ logs / image.sum() - multiplier * matrix.T @ score
        return np.append(stationary, deviance_of(counts, mean, sigma) / bound - 1)

    guess = np.log(np.append(np.maximum(start, 1e-30), float(result.multiplier)))
    root = scipy.optimize.root(conditions, guess, method="lm", tol=1e-14)
    assert np.abs(root.fun).max() < 1e-6
    image = np.zeros(VOXELS)
    image[seen] = np.exp(root.x[:-1])
    return image, np.exp(root.x[-1])


@pytest.mark.parametrize("number", range(1, 7))
def test_matches_cvxpy(reference_data, number):
    case = np.load(reference_data / "maxent" / f"p{number}.npz")
    result = quietly(model_of(case["A"], case["background"]), case["y"], case["C"], case["measure"])
    regime = Regime[str(case["regime"]).upper().replace("-", "_")]
    assert result.image.dtype == jnp.float32
    assert result.regime == regime
    assert result.status == (Status.INFEASIBLE if regime == Regime.INFEASIBLE else Status.OK)
    assert distance(result.image, case["x_maxent"]) < (1e-3 if regime <= Regime.ACTIVE else 5e-3)


@given(st.integers(0, 10**6), st.floats(2, 6), st.sampled_from([0, 0.3, 3]), st.floats(0.05, 0.9))
def test_an_active_solution_meets_the_optimality_conditions(seed, digits, background, share):
    matrix, r, counts, measure = scan(seed, 10**digits, background)
    model = model_of(matrix, r)
    best, flat = (float(quietly(model, counts, bound, measure).deviance) for bound in (1e-3, 1e9))
    bound = best + share * (flat - best)
    result = maxent(model, counts, bound, measure)
    image, multiplier = solve_conditions(matrix, r, counts, measure, bound, result)
    assert (result.status, result.regime) == (Status.OK, Regime.ACTIVE)
    assert distance(result.image, image) < 1e-3
    assert result.multiplier == pytest.approx(multiplier, rel=1e-2)
    assert result.deviance == pytest.approx(deviance_of(counts, matrix @ result.image + r), rel=1e-3)
    assert result.deviance == pytest.approx(bound, rel=2e-3)


@given(st.integers(0, 10**6), st.sampled_from([1e-4, 1, 1e4]))
def test_gaussian_data_may_be_negative_and_have_unequal_errors(seed, unit):
    matrix, r, counts, measure = scan(seed, background=0.3, peak=0.2)
    random = np.random.default_rng(seed)
    sigma = np.float32(unit * random.uniform(3, 9, BINS))
    data = np.float32(unit * counts)
    data[0], sigma[0] = -unit, 100 * unit
    model = model_of(matrix, unit * r)
    result = maxent(model, data, measure=measure, sigma=sigma)
    image, _ = solve_conditions(matrix, unit * r, data, measure, float(result.bound), result, sigma)
    assert (result.status, result.regime) == (Status.OK, Regime.ACTIVE)
    assert result.bound >= BINS
    assert distance(result.image, image) < 1e-3


def test_an_infeasible_gaussian_bound_gives_least_squares():
    matrix, r, counts, measure = scan(0, used=10)
    data, sigma = counts - 40, np.linspace(3, 9, BINS, dtype=np.float32)
    result = quietly(model_of(matrix, r), data, 1.0, measure, sigma=sigma)
    assert result.status == Status.INFEASIBLE
    assert distance(result.image, scipy.optimize.nnls(matrix / sigma[:, None], data / sigma)[0]) < 1e-3


@pytest.mark.parametrize("background", [0, 0.5, 30])
def test_a_slack_bound_gives_the_best_multiple_of_the_measure(background):
    matrix, r, counts, measure = scan(1, background=background)
    result = maxent(model_of(matrix, r), counts, 1e9, measure)
    flat = matrix.astype(float) @ measure
    scale = scipy.optimize.brentq(lambda t: flat @ (counts / (t * flat + r) - 1), 1e-3, 1e3)
    assert (result.status, result.regime, result.multiplier, result.pairs) == (Status.OK, Regime.SLACK, 0, 1)
    np.testing.assert_allclose(result.image, scale * measure, rtol=1e-4)


def test_counts_below_the_background_may_need_an_image_though_the_best_flat_one_is_empty():
    matrix, r, counts, measure = (
        np.eye(BINS, VOXELS, dtype=np.float32),
        np.full(BINS, 10, np.float32),
        np.full(BINS, 8, np.float32),
        UNIFORM,
    )
    counts[0] = 40
    model = model_of(matrix, r)
    assert not maxent(model, counts, 1e3, measure).image.any()
    result = maxent(model, counts, 30.0, measure)
    assert distance(result.image, solve_conditions(matrix, r, counts, measure, 30.0, result)[0]) < 1e-3


@pytest.mark.parametrize("bound", [0.0, 2.0])
def test_an_infeasible_bound_gives_the_flagged_maximum_likelihood_image(bound):
    matrix, r, counts, measure = scan(2, used=8)
    with pytest.warns(MaxEntWarning, match="maximum-likelihood image"):
        result = maxent(model_of(matrix, r), counts, bound, measure)
    image, columns = np.ones(8), matrix[:, :8].astype(float)
    for _ in range(5000):
        image *= columns.T @ (counts / np.maximum(columns @ image, 1e-300)) / columns.sum(axis=0)
    assert (result.status, result.regime, result.multiplier) == (Status.INFEASIBLE, Regime.INFEASIBLE, np.inf)
    assert distance(result.image[:8], image) < 1e-3
    assert not result.image[8:].any()


def test_an_exact_fit_recovers_an_image_of_the_exponential_form():
    matrix, r, _, measure = scan(3, background=0.3)
    v = np.random.default_rng(0).normal(size=BINS)

    # Any image of this form with v . (A x) = 0 has the most entropy of those with its projection.
    def image_at(shift):
        return 30 * measure * np.exp(matrix.T @ (v - shift)) * (matrix[0] == 0)

    truth = image_at(scipy.optimize.brentq(lambda shift: (v - shift) @ matrix @ image_at(shift), -5, 5))
    result = maxent(model_of(matrix, r), np.float32(matrix @ truth + r), 0, measure)
    assert (result.status, result.regime) == (Status.OK, Regime.EXACT_FIT)
    assert distance(result.image, truth) < 1e-3
    assert not result.image[matrix[0] > 0].any()


@pytest.mark.parametrize("seed", range(4))
def test_a_bound_just_above_the_least_deviance_is_met(seed):
    matrix, r, counts, measure = scan(seed, 1e6, 3, used=26, peak=0.3)
    model = model_of(matrix, r)
    bound = 1.05 * float(quietly(model, counts, 0, measure).deviance) + 0.05
    result = maxent(model, counts, bound, measure)
    assert (result.status, result.regime) == (Status.OK, Regime.ACTIVE)
    assert distance(result.image, solve_conditions(matrix, r, counts, measure, bound, result)[0]) < 1e-3


def test_a_run_that_is_cut_short_says_so():
    matrix, r, counts, measure = scan(4, 1e5)
    with pytest.warns(MaxEntWarning, match="max_pairs"):
        result = maxent(model_of(matrix, r), counts, 24.0, measure, max_pairs=5)
    assert (result.status, result.pairs) == (Status.ITERATION_LIMIT, 5)
    with pytest.warns(MaxEntWarning, match="float64"):
        result = maxent(model_of(matrix, r), counts, 24.0, measure, tolerance=1e-12, max_pairs=10**5)
    assert result.status == Status.STALLED
    assert distance(result.image, solve_conditions(matrix, r, counts, measure, 24.0, result)[0]) < 1e-3


def test_float64_reaches_a_tight_tolerance(float64):
    matrix, r, counts, measure = scan(5, background=0.3)
    result = maxent(model_of(matrix, r), counts.astype(float), 24.0, measure, tolerance=1e-9)
    assert result.image.dtype == jnp.float64
    assert distance(result.image, solve_conditions(matrix, r, counts, measure, 24.0, result)[0]) < 1e-6


@pytest.mark.parametrize("scale", [1e-10, 1e10])
def test_the_image_scales_inversely_with_the_operator(scale):
    matrix, r, counts, measure = scan(6, background=0.3)
    plain = maxent(model_of(matrix, r), counts, 24.0, measure)
    scaled = maxent(model_of(matrix * np.float32(scale), r), counts, 24.0, measure * np.float32(scale))
    assert distance(scaled.image * scale, plain.image) < 1e-3
    assert scaled.multiplier * scale == pytest.approx(float(plain.multiplier), rel=1e-2)


def test_dead_bins_excluded_voxels_and_empty_scans():
    matrix, r, counts, measure = scan(7, used=60)
    matrix[0], measure[:3] = 0, 0
    with pytest.warns(UnexplainedCountsWarning):
        result = maxent(model_of(matrix, r), counts, 24.0, measure)
    assert (result.status, result.unexplained_bins) == (Status.OK, 1)
    np.testing.assert_array_equal(result.image > 0, (measure > 0) & matrix.any(axis=0))
    for bound in (None, 0.0, 24.0):
        result = maxent(model_of(matrix, r), 0 * counts, bound, measure)
        assert result.status == Status.OK
        assert not result.image.any()


@pytest.mark.parametrize("bound", [None, 24.0])
def test_counts_that_only_the_measure_cannot_explain_make_the_bound_infeasible(bound):
    matrix, counts = np.eye(BINS, VOXELS, dtype=np.float32), np.arange(BINS, dtype=np.float32) + 50
    with pytest.warns((MaxEntWarning, UnexplainedCountsWarning)):
        result = maxent(model_of(matrix), counts, bound, np.float32(np.arange(VOXELS) > 0))
    assert (result.status, result.regime, result.unexplained_bins) == (
        Status.INFEASIBLE,
        Regime.INFEASIBLE,
        1,
    )
    assert result.deviance == np.inf
    np.testing.assert_allclose(result.image[1:BINS], counts[1:], rtol=1e-3)


def resumable(case):
    """The arguments of a run of many pairs: with the default bound, an active one, an infeasible one or 0."""
    matrix, r, counts, measure = scan(4, 1e5, used=8 if case == "infeasible" else VOXELS)
    return (
        model_of(matrix, r),
        counts,
        {"default": None, "active": 24.0, "infeasible": 2.0}.get(case, 0),
        measure,
    )


def assert_same_run(result, expected):
    for name in ("image", "status", "regime", "iterations", "pairs", "deviance", "bound", "multiplier"):
        np.testing.assert_array_equal(getattr(result, name), getattr(expected, name), name)


@pytest.mark.parametrize("case", ["default", "active", "infeasible", "exact"])
def test_a_resumed_run_is_one_longer_run_and_compiles_nothing(case, caplog):
    arguments = resumable(case)
    whole, first = quietly(*arguments), quietly(*arguments, max_pairs=6)
    with jax.log_compiles():
        assert_same_run(quietly(*arguments, max_pairs=5, init=first), quietly(*arguments, max_pairs=11))
        result = first
        while result.status == Status.ITERATION_LIMIT:
            result = quietly(*arguments, max_pairs=7, init=result)
        assert_same_run(result, whole)
        assert_same_run(quietly(*arguments, max_pairs=3, init=whole), whole)
    assert first.status == Status.ITERATION_LIMIT and whole.state is None
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize("case", ["default", "infeasible", "exact"])
def test_a_run_that_is_killed_after_each_checkpoint_ends_as_an_unbroken_one(case, tmp_path, monkeypatch):
    arguments, write, lines = resumable(case), CheckpointFile.write, []
    checkpoint = jp.solvers.Checkpoint(tmp_path / "run.npz", every=6, report=lines.append)

    def write_and_die(file, tree):
        write(file, tree)
        raise InterruptedError

    monkeypatch.setattr(CheckpointFile, "write", write_and_die)
    result, kills = None, -1
    while result is None:
        kills += 1
        with contextlib.suppress(InterruptedError):
            result = quietly(*arguments, checkpoint=checkpoint)
    assert_same_run(result, quietly(*arguments))
    assert len(lines) == kills >= result.pairs // 6 - 2 > 0
    for index, other in enumerate([model_of(scan(5)[0]), arguments[1] + 1, 30.0, arguments[3] ** 2]):
        with pytest.raises(ValueError, match="from a run that differs"):
            maxent(*arguments[:index], other, *arguments[index + 1 :], checkpoint=checkpoint)


def test_a_resumed_run_does_not_repeat_its_pairs(monkeypatch):
    arguments, pairs = resumable("active"), []
    first = quietly(*arguments, max_pairs=10)
    monkeypatch.setattr("tqdm.tqdm.update", lambda _, steps: pairs.append(steps))
    quietly(*arguments, max_pairs=4, init=first, progress=True)
    assert sum(pairs) == 4


@pytest.mark.parametrize("changed", range(4))
def test_a_result_of_another_problem_leaves_no_trace(changed):
    arguments = list(resumable("active"))
    other = quietly(*arguments, max_pairs=10)
    matrix, r, _, _ = scan(4, 1e5)
    changes = model_of(matrix[:, ::-1], r), arguments[1] + 1, 30.0, arguments[3] ** 2
    arguments[changed] = changes[changed]
    assert_same_run(maxent(*arguments, init=other), maxent(*arguments))


@pytest.mark.slow
def test_entropy_can_fall_on_a_finer_grid_only_where_the_bound_is_infeasible():
    """As in Gelman's Table 1. The fine grid holds every coarse image, but its ML image is rougher."""
    models = [
        jp.EmissionModel(jp.projectors.detector_ring(jp.ImageGrid((n, n), 2 / n), 8, 4.0)) for n in (4, 8)
    ]
    mean = np.asarray(models[0].mean(np.full((4, 4), 20.0) + 180 * (np.arange(16) == 5).reshape(4, 4)))
    rises = {Regime.ACTIVE: [], Regime.INFEASIBLE: []}
    for counts in np.float32(np.random.default_rng(0).poisson(mean, (100, *mean.shape))):
        coarse, fine = (quietly(model, counts, 12.0) for model in models)
        if coarse.regime == fine.regime != Regime.SLACK:
            before, after = (float(relative_entropy(r.image, np.ones(r.image.shape))) for r in (coarse, fine))
            rises[Regime(int(fine.regime))].append(after - before)
    assert max(rises[Regime.ACTIVE]) < 0 < min(rises[Regime.INFEASIBLE])


def test_expected_deviance_is_the_sum_over_counts():
    means = np.array([0, 1e-6, 0.01, 0.5, 1.33, 5, 11.9, 12.1, 50, 900])
    counts = np.arange(2000)[:, None]
    terms = (
        2 * scipy.special.kl_div(counts, np.maximum(means, 1e-300)) * scipy.stats.poisson.pmf(counts, means)
    )
    np.testing.assert_allclose(expected_deviance(means), terms.sum(axis=0), rtol=5e-5, atol=1e-30)


@pytest.mark.slow
def test_each_replicate_has_its_own_regime_and_status_under_jit_and_vmap():
    matrix, r, noisy, measure = scan(9, used=12)
    model, exact = model_of(matrix, r), matrix @ np.linspace(5, 50, VOXELS, dtype=np.float32)
    counts = np.stack([noisy, noisy, noisy, exact, noisy, noisy, noisy])
    bounds = np.float32([1e6, 40, 0.5, 0, -1, 40, 40])
    measures = np.tile(measure, (7, 1))
    counts[5, 0], measures[6, 0] = np.nan, -1
    batch = jax.jit(jax.vmap(lambda *arguments: maxent(model, *arguments)))(counts, bounds, measures)
    np.testing.assert_array_equal(batch.regime[:4], list(Regime))
    for index in range(4):
        alone = quietly(model, counts[index], bounds[index], measure)
        assert batch.status[index] == alone.status
        assert distance(batch.image[index], alone.image) < 1e-3
    assert batch.state is None
    assert (batch.status[4:] == Status.INVALID_INPUT).all()
    assert not batch.image[4:].any()


@pytest.mark.slow
def test_a_traced_run_resumes():
    model, counts, bound, measure = resumable("active")
    run = jax.jit(lambda init: maxent(model, counts, bound, measure, max_pairs=6, init=init))
    result, expected = (
        run(quietly(model, counts, bound, measure, max_pairs=6)),
        quietly(model, counts, bound, measure, max_pairs=12),
    )
    assert result.pairs == 12
    assert distance(result.image, expected.image) < 1e-4


def test_the_lagrangian_and_the_dual_meet_at_the_solution():
    matrix, r, counts, measure = scan(10, background=0.3)
    model = model_of(matrix, r)
    problem, result = (
        Problem.of(model, counts, 24.0, measure),
        maxent(model, counts, 24.0, measure, tolerance=1e-4),
    )
    entropy = scipy.stats.entropy(result.image, measure)

    @eqx.filter_jit
    def at(image):
        point, _ = on_edge(problem, Point.of(problem, model.mean(image), result.multiplier))
        conditions = optimality(problem, image, result.multiplier)
        return dual(problem, point), lagrangian(problem, image, result.multiplier), conditions

    lower, upper, (gradient, excess) = at(result.image)
    np.testing.assert_allclose([lower, upper], entropy, rtol=1e-4)
    assert np.abs(gradient).max() < 1e-4 and abs(excess) < 1e-2
    lower, upper, (gradient, _) = at(result.image * np.linspace(0.8, 1.2, VOXELS, dtype=np.float32))
    assert lower < entropy < upper
    assert np.abs(gradient).max() > 1e-3


@given(st.integers(0, 10**6))
def test_relative_entropy_matches_scipy(seed):
    random = np.random.default_rng(seed)
    values, measure = random.gamma(0.5, size=(2, VOXELS)) * (random.random((2, VOXELS)) < [[0.8], [0.99]])
    assert relative_entropy(values, measure) == pytest.approx(scipy.stats.entropy(values, measure), rel=1e-5)
    assert relative_entropy(3 * measure, measure) < 1e-12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"deviance": -1}, "`deviance` is negative"),
        ({"deviance": np.nan}, "`deviance` is NaN"),
        ({"deviance": np.ones(2)}, "`deviance` has shape"),
        ({"measure": -UNIFORM}, "`measure` is negative"),
        ({"measure": 0 * UNIFORM}, "`measure` is 0 in every voxel"),
        ({"measure": UNIFORM[1:]}, "`measure` has shape"),
        ({"counts": -np.ones(BINS)}, "`counts` is negative"),
        ({"counts": np.full(BINS, np.inf), "sigma": 1}, "`counts` holds NaN or infinite"),
        ({"sigma": 0}, "`sigma` must be positive"),
        ({"tolerance": 0}, "`tolerance` must be positive"),
        ({"max_pairs": 1}, "`max_pairs` must be at least"),
    ],
)
def test_bad_arguments_are_named(options, message):
    matrix, r, counts, _ = scan(0)
    with pytest.raises(ValueError, match=message):
        maxent(model_of(matrix, r), **{"counts": counts, "deviance": 24.0} | options)


def test_other_models_and_negative_operators_are_refused():
    class Events(Model):
        sensitivity = log_likelihood = total_background = None

    matrix, r, counts, measure = scan(0)
    with pytest.raises(TypeError, match="needs an `EmissionModel`"):
        maxent(Events(jp.MatrixOperator(matrix), jnp.ones(()), jnp.zeros(())), counts)
    with pytest.raises(ValueError, match="negative entries"):
        maxent(model_of(matrix - np.float32(0.1), r + 1), counts, 24.0, measure)
