import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from random_problems import VOXELS, EventModel, problems, random_problem

import jaxpet as jp
from jaxpet.solvers import Iterate
from jaxpet.solvers.stopping import DevianceTarget, DualityGap, duality_gap

CAP = 400


@eqx.filter_jit
def gap_at(model, counts, image):
    return duality_gap(Iterate(model, counts, image, model.sensitivity(image.dtype)))


def gap_and_deviance(iterate):
    return duality_gap(iterate), -2 * iterate.log_likelihood


@pytest.mark.parametrize("double", [False, True])
@given(problem=problems(), scale=st.sampled_from([1.0, 1e-3, 0.9, 30.0]))
def test_the_gap_never_understates_the_excess_deviance(double, problem, scale):
    best = problem.ml_image()
    with jax.enable_x64(double):
        for image in (scale * problem.start, scale * best, (problem.start + 99 * best) / 100):
            gap = gap_at(problem.model, jnp.asarray(problem.counts), jnp.asarray(image))
            assert gap >= 2 * (problem.misfit(image) - problem.misfit(best))


@given(problem=problems())
def test_the_gap_is_that_of_the_dual_point_and_closes_at_the_optimum(problem):
    y, r, matrix = problem.counts, problem.background, problem.matrix
    ratio = y / (matrix @ problem.start + r)
    w = ratio / max((matrix.T @ ratio / matrix.sum(axis=0)).max(), ratio @ r / max(y.sum(), 1e-300), 1e-300)
    dual = y[y > 0] @ np.log(w[y > 0]) + r @ (1 - w)
    with jax.enable_x64(True):
        gap, closed = (
            float(gap_at(problem.model, y, image)) for image in (problem.start, problem.ml_image())
        )
    np.testing.assert_allclose(gap, 2 * (problem.misfit(problem.start) - dual), rtol=1e-8)
    assert closed <= 1e-5 * (1 + y.sum())


def test_events_have_the_gap_of_their_histogram_but_no_deviance(float64):
    problem = random_problem(1, level=1.0)
    model, weights = EventModel.of(problem)
    assert len(weights) < len(problem.counts)
    binned = gap_at(problem.model, problem.counts, problem.start)
    np.testing.assert_allclose(gap_at(model, weights, problem.start), binned, rtol=1e-12)
    with pytest.raises(TypeError, match="binned counts"):
        jp.mlem(model, weights, stop=DevianceTarget(10))


def test_counts_that_nothing_explains_and_unseen_voxels_do_not_hold_the_gap_open():
    problem = random_problem(0, background=0.0)
    matrix = problem.matrix.copy()
    matrix[problem.counts.argmax()], matrix[:, 0] = 0, 0
    with pytest.warns(jp.solvers.UnexplainedCountsWarning):
        result = run(problem._replace(matrix=matrix), DualityGap(0.1))
    assert result.status == jp.Status.OK


def test_voxels_outside_the_field_of_view_do_not_hold_the_gap_open():
    class Narrow(jp.EmissionModel):
        def field_of_view(self):
            return jnp.arange(VOXELS) > 0

    model, counts = Narrow(jp.MatrixOperator(np.eye(VOXELS)), background=1.0), jnp.full(VOXELS, 5.0)
    assert gap_at(model, counts, jnp.array([0.0, 4, 4, 4, 4])) < 1e-4
    assert gap_at(model, counts, jnp.array([1e-6, 4, 4, 4, 4])) > 2 * (5 * np.log(5) - 4)


def run(problem, rule):
    return jp.mlem(problem.model, problem.counts, CAP, record=gap_and_deviance, stop=rule)


def test_a_run_stops_at_the_first_certified_image():
    problem = random_problem(0)
    result = run(problem, DualityGap(0.1))
    assert result.status == jp.Status.OK
    assert result.iterations == 1 + np.argmax(result.history[0] <= 0.1) < CAP
    assert 2 * (problem.misfit(result.image) - problem.misfit(problem.ml_image())) <= 0.1


def test_a_tolerance_below_rounding_is_not_claimed_and_no_counts_need_no_iterations():
    problem = random_problem(0)
    assert run(problem, DualityGap(1e-9)).status == jp.Status.ITERATION_LIMIT
    empty = run(problem._replace(counts=0 * problem.counts), DualityGap(0))
    assert (empty.status, empty.iterations) == (jp.Status.OK, 0)


def test_each_replicate_stops_at_its_own_deviance_target():
    problem = random_problem(0)
    least = 2 * problem.misfit(problem.ml_image())
    targets = least + jnp.array([3.0, 0.1, -0.1])
    result = jax.jit(jax.vmap(lambda target: run(problem, DevianceTarget(target))))(targets)
    assert result.status.tolist() == [jp.Status.OK, jp.Status.OK, jp.Status.ITERATION_LIMIT]
    unstopped = np.asarray(result.history[1][2])
    assert result.iterations.tolist() == [*(1 + np.argmax(unstopped <= t) for t in targets[:2]), CAP]
    assert 2 * problem.misfit(result.image[1]) <= targets[1] < 2 * problem.misfit(result.image[0])


@pytest.mark.parametrize("rule", [DualityGap, DevianceTarget])
def test_a_new_threshold_does_not_retrace(rule):
    traces = []
    use = eqx.filter_jit(lambda stop: traces.append(stop))
    for threshold in (1.0, 2, np.float64(3), jnp.float32(4)):
        use(rule(threshold))
    assert len(traces) == 1


@pytest.mark.parametrize("rule", [DualityGap, DevianceTarget])
@pytest.mark.parametrize(("value", "cause"), [(-1.0, "negative"), (np.nan, "NaN"), (np.ones(2), "vmap")])
def test_a_bad_threshold_is_refused(rule, value, cause):
    with pytest.raises(ValueError, match=cause):
        rule(value)
