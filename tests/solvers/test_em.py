"""`em_step`, `mlem` and `osem` against NumPy loops. The tests share shapes, and with them compiled code."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import kl_div

import jaxpet as jp
from jaxpet.solvers import UnexplainedCountsWarning

VIEWS, RADIAL, VOXELS, STEPS = 7, 3, 6, 4
SOLVERS = {
    1: lambda model, counts, **options: jp.mlem(model, counts, STEPS, **options),
    3: lambda model, counts, **options: jp.osem(model, counts, 3, STEPS, **options),  # of 3, 2 and 2 views
}
both_solvers = pytest.mark.parametrize("subsets", SOLVERS, ids=["mlem", "osem"])


class Problem:
    def __init__(self, seed=0):
        rng = np.random.default_rng(seed)
        self.matrix, self.start = rng.random((VIEWS, RADIAL, VOXELS)) ** 2, rng.uniform(1, 9, VOXELS)
        self.factors, self.background = rng.uniform(0.2, 1, (2, VIEWS, RADIAL))
        self.counts = rng.poisson(self.mean(rng.uniform(0, 9, VOXELS))).astype(float)

    def model(self, convert=np.asarray):
        operator = jp.MatrixOperator(convert(self.matrix.reshape(-1, VOXELS)), out_shape=(VIEWS, RADIAL))
        return jp.EmissionModel(operator, self.factors, self.background)

    def mean(self, image):
        return self.factors * (self.matrix @ image) + self.background

    def log_likelihood(self, image, views=slice(None)):
        return -kl_div(self.counts, self.mean(image))[views].sum()

    def images(self, subsets, passes=STEPS, start=None):
        """The start, and the image after each subset."""
        system = self.factors[..., None] * self.matrix
        uniform = (system.sum(axis=(0, 1)) > 0) * self.counts.sum() / system.sum()
        images = [uniform if start is None else start]
        for q in list(range(subsets)) * passes:
            mean, sensitivity = self.mean(images[-1]), system[q::subsets].sum(axis=(0, 1))
            ratio = np.divide(self.counts, mean, out=np.zeros_like(mean), where=mean > 0)
            back = np.tensordot(ratio[q::subsets], system[q::subsets])
            images.append(
                images[-1] * np.divide(back, sensitivity, out=np.ones(VOXELS), where=sensitivity > 0)
            )
        return images


def assert_close(actual, expected, rtol=2e-5):
    np.testing.assert_allclose(actual, expected, rtol=rtol)


@given(st.integers(0, 2**31))
def test_mlem_and_its_history_follow_numpy(seed):
    problem = Problem(seed)
    result, images = jp.mlem(problem.model(), problem.counts, STEPS), problem.images(1)
    assert_close(result.image, images[-1])
    assert_close(result.history, [problem.log_likelihood(image) for image in images[1:]])
    assert (result.status, result.iterations, result.unexplained_bins) == (jp.Status.OK, STEPS, 0)


@given(st.integers(0, 2**31))
def test_osem_with_unequal_subsets_and_its_history_follow_numpy(seed):
    problem = Problem(seed)
    result, images = SOLVERS[3](problem.model(), problem.counts), problem.images(3)
    assert_close(result.image, images[-1])
    parts = [problem.log_likelihood(image, slice(k % 3, None, 3)) for k, image in enumerate(images[:-1])]
    assert_close(result.history, np.reshape(parts, (STEPS, 3)).sum(axis=1))


def test_osem_on_a_sparse_matrix_in_float64_records_any_function_of_each_pass(float64):
    def record(iterate):
        return {"image": iterate.image, "fit": iterate.log_likelihood}

    problem = Problem()
    result = jp.osem(problem.model(scipy.sparse.csr_array), problem.counts, VIEWS, 2, record=record)
    images = problem.images(VIEWS, 2)[VIEWS::VIEWS]
    assert_close(result.history["image"], images, 1e-12)
    assert_close(result.history["fit"], [problem.log_likelihood(image) for image in images], 1e-12)


def test_big_endian_arrays_from_raw_files_are_accepted():
    problem = Problem()
    expected = problem.images(1)[-1]
    problem.matrix, problem.factors = problem.matrix.astype(">f4"), problem.factors.astype(">f4")
    assert_close(jp.mlem(problem.model(), problem.counts.astype(">f4"), STEPS).image, expected)


def test_em_step_is_one_update():
    problem = Problem()
    image = jax.jit(jp.em_step)(problem.model(), problem.counts.astype(np.uint16), problem.start)
    assert_close(image, problem.images(1, 1, problem.start)[-1])


@both_solvers
@pytest.mark.parametrize("scale", [1e-10, 1e10])
def test_the_image_scales_inversely_with_the_operator(subsets, scale):
    problem = Problem()
    expected = problem.images(subsets)[-1] / scale
    problem.matrix *= scale
    assert_close(SOLVERS[subsets](problem.model(), problem.counts).image, expected)


def test_a_voxel_that_one_subset_misses_survives_it():
    problem = Problem()
    problem.matrix[1::3, :, 2] = 0
    image = SOLVERS[3](problem.model(), problem.counts).image
    assert image[2] > 0
    assert_close(image, problem.images(3)[-1])


def damaged():
    """An unseen voxel, and two dead bins of which one holds counts."""
    problem = Problem()
    problem.matrix[..., 0] = problem.factors[4, :2] = problem.background[4, :2] = 0
    problem.counts[4, :2] = 5, 0
    return problem


@both_solvers
def test_counts_that_nothing_explains_are_left_out_and_reported(subsets):
    problem = damaged()
    with pytest.warns(UnexplainedCountsWarning, match="1 bin"):
        result = SOLVERS[subsets](problem.model(), problem.counts)
    assert (result.status, result.unexplained_bins, result.image[0]) == (jp.Status.OK, 1, 0)
    assert_close(result.image, problem.images(subsets)[-1])
    assert np.isfinite(result.history).all()


@both_solvers
def test_replicates_have_their_own_status_and_finite_gradients_despite_dead_bins(subsets):
    problem = damaged()

    def total(model, counts):
        result = SOLVERS[subsets](model, counts)
        return result.image.sum(), result

    counts = np.array([1, 0, -1, np.nan])[:, None, None] * problem.counts
    run = jax.jit(jax.vmap(jax.grad(total, (0, 1), has_aux=True), (None, 0)))
    (by_model, by_counts), result = run(problem.model(), counts)
    assert result.status.tolist() == [jp.Status.OK] * 2 + [jp.Status.INVALID_INPUT] * 2
    assert_close(result.image, [problem.images(subsets)[-1], *np.zeros((3, VOXELS))])
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((by_model, by_counts)))

    for name, gradient in (("counts", by_counts), ("factors", by_model.factors)):
        totals = []
        for change in (1e-6, -1e-6):
            moved = damaged()
            getattr(moved, name)[2, 1] += change
            totals.append(moved.images(subsets)[-1].sum())
        assert_close(gradient[0, 2, 1], (totals[0] - totals[1]) / 2e-6, 1e-3)


@both_solvers
def test_new_counts_and_factors_do_not_recompile(subsets, caplog):
    first, second = Problem(1), Problem(2)
    SOLVERS[subsets](first.model(), first.counts)
    with jax.log_compiles():
        SOLVERS[subsets](second.model(), second.counts)
        assert not caplog.records
        jax.jit(lambda: jnp.zeros(3))()
        assert caplog.records


@pytest.mark.parametrize(("subsets", "bar"), [(1, "EM-ML: 100%"), (3, "OSEM: 100%")])
def test_a_progress_bar_runs_to_its_end_only_when_wanted_and_not_traced(subsets, bar, capsys):
    problem, solve = Problem(), SOLVERS[subsets]
    solve(problem.model(), problem.counts)
    traced = jax.make_jaxpr(lambda: solve(problem.model(), problem.counts, progress=True))()
    assert capsys.readouterr().err == "" and "callback" not in str(traced)
    assert_close(solve(problem.model(), problem.counts, progress=True).image, problem.images(subsets)[-1])
    assert bar in capsys.readouterr().err


def test_the_default_start_fills_the_field_of_view_so_corners_stay_empty():
    grid = jp.ImageGrid((12, 12), 2.0)
    model = jp.EmissionModel(jp.projector(jp.ParallelBeam(8, 10, 2.0), grid))
    image = np.asarray(jp.mlem(model, np.ones((8, 10)), 0).image)
    inside = np.hypot(*np.ix_(*grid.axes_mm())) <= 10
    assert_close(image, inside * image.max())
    assert_close(model.mean(image).sum(), 80)


def test_an_operator_with_negative_entries_is_named_as_the_cause():
    problem = Problem()
    problem.matrix[0, 0, 0], problem.counts[0, 0], problem.background[0, 0] = -1, 1e4, 1e3
    with pytest.raises(ValueError, match="negative entries"):
        jp.mlem(problem.model(), problem.counts, 1)


BAD = {
    r"`counts` has shape \(3, 7\)": lambda model, y: jp.mlem(model, y.T),
    "vmap": lambda model, y: jp.mlem(model, y[None]),
    "`counts` is negative.*raw prompts": lambda model, y: jp.osem(model, y - 50, 2),
    "`counts` is NaN": lambda model, y: jp.mlem(model, y * np.nan),
    "`init` has shape": lambda model, y: jp.mlem(model, y, init=np.ones(2)),
    "`init` is negative": lambda model, y: jp.mlem(model, y, init=-np.ones(VOXELS)),
    "`init` is 0 everywhere": lambda model, y: jp.osem(model, y, 2, init=np.zeros(VOXELS)),
    "`iterations` must be a Python integer": lambda model, y: jp.mlem(model, y, 2.5),
    "exceeds the 7 views": lambda model, y: jp.osem(model, y, 8),
    "`subsets` must be at least 1": lambda model, y: jp.osem(model, y, 0),
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_input_is_explained(cause):
    problem = Problem()
    with pytest.raises(ValueError, match=cause):
        BAD[cause](problem.model(), problem.counts)


def test_an_operator_in_place_of_a_model_is_explained():
    problem = Problem()
    with pytest.raises(TypeError, match="EmissionModel"):
        jp.mlem(problem.model().operator, problem.counts)
