import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from random_problems import EventModel, problems, random_problem
from scipy.special import kl_div

import jaxpet as jp
from jaxpet.diagnostics import check_convergence, discrimination

ITERATIONS = 200


def report_of(problem, **options):
    with jax.enable_x64(True):
        return jax.device_get(
            check_convergence(problem.model, problem.counts, ITERATIONS, problem.start, **options)
        )


def assert_nonnegative(margins, problem):
    for name, margin in margins.items():
        assert margin.min() >= -1e-12 * (1 + problem.counts.sum()), name


@given(problem=problems())
def test_every_inequality_holds_against_a_longer_run_and_against_scipy(problem):
    for reference in (None, problem.ml_image()):
        report = report_of(problem, reference=reference)
        assert len(report.margins) == 10
        assert_nonnegative(report.margins, problem)


@given(problem=problems(noisy=False))
def test_the_printed_forms_hold_on_consistent_counts(problem):
    assert_nonnegative(report_of(problem, reference=problem.truth).printed_margins, problem)


def test_on_noisy_counts_the_printed_forms_fail_and_only_the_excess_is_small_o(float64):
    report = report_of(random_problem(0, background=0.0, column_decades=0))
    assert report.holds
    assert len(report.printed_margins) == 4
    assert all(margin.min() < -1 for margin in report.printed_margins.values())
    verdicts = {line[:28].strip(): line.split("  ")[-1] for line in str(report).splitlines()[1:]}
    assert all((verdict == "fails") == ("printed" in name) for name, verdict in verdicts.items())

    k, terms = np.arange(ITERATIONS + 1), report.terms
    assert (np.diff((k * terms.misfit)[20:]) > 0).all()
    for sequence in (terms.excess, terms.step, terms.squared_step):
        assert (k * sequence)[-1] < 1e-3 * (k * sequence).max()


def test_terms_and_margins_match_a_numpy_run():
    problem = random_problem(3)
    matrix, s, best = problem.matrix, problem.matrix.sum(axis=0), problem.ml_image()
    images = [problem.start]
    for _ in range(9):
        images.append(
            images[-1] * (matrix.T @ (problem.counts / (matrix @ images[-1] + problem.background))) / s
        )
    x, update = np.array(images[:-1]), np.array(images[1:])
    misfit = np.array([problem.misfit(image) for image in x])
    excess, distance, step = misfit - problem.misfit(best), kl_div(best, x) @ s, kl_div(update, x) @ s
    norm, constant = np.abs(update - x) @ s, (2 * update + 4 * x) @ s / 3
    report = report_of(problem, reference=best)

    terms = {"misfit": misfit, "excess": excess, "distance": distance, "step": step, "step_norm": norm}
    for name, expected in (terms | {"pinsker_constant": constant, "trues": x @ s}).items():
        np.testing.assert_allclose(getattr(report.terms, name)[:9], expected, rtol=1e-6, err_msg=name)
    margins = {
        "proposition_1": misfit[7] - misfit[8] - step[7],
        "proposition_2_misfit": misfit[7] - misfit[8],
        "proposition_2_distance": distance[7] - distance[8],
        "proposition_3": distance[7] - distance[8] - excess[7],
        "corollary_1": distance[0] / 8 - excess[7],
        "corollary_2": distance[0] - excess[:8].sum(),
        "corollary_3": distance[3] / 5 - excess[7],
        "step_bound": excess[7] - step[7],
        "norm_bound": step[7] - norm[7] ** 2 / constant[7],
    }
    for name, expected in margins.items():
        np.testing.assert_allclose(report.margins[name][7], expected, rtol=1e-5, err_msg=name)


def test_a_reference_from_another_solver_may_leave_traces_where_em_underflows(float64):
    problem = random_problem(1, level=0.5, background=0.0)
    report = report_of(problem, reference=problem.ml_image() + 1e-10)
    assert report.image.min() == 0
    assert report.holds


def test_a_violation_shows(float64):
    report = report_of(random_problem(0))
    assert report.holds
    spoiled = dataclasses.replace(
        report, margins=report.margins | {"step_bound": -report.margins["step_bound"]}
    )
    assert not spoiled.holds


def test_events_have_the_margins_of_their_histogram(float64):
    problem = random_problem(1, level=1.0)
    events = check_convergence(*EventModel.of(problem), ITERATIONS, problem.start)
    for name, margin in report_of(problem).margins.items():
        np.testing.assert_allclose(events.margins[name], margin, atol=1e-9, err_msg=name)


@pytest.mark.slow
def test_float32_replicates_under_jit_and_vmap():
    batch = [random_problem(seed, level=10.0 ** (seed % 8 - 1), background=seed % 3) for seed in range(48)]
    models = jax.tree.map(lambda *leaves: np.stack(leaves), *(problem.model for problem in batch))
    counts = np.stack([problem.counts for problem in batch])
    counts[0], counts[1, 0] = 0, -1
    report = eqx.filter_jit(jax.vmap(lambda model, y: check_convergence(model, y, ITERATIONS)))(
        models, counts
    )
    assert report.terms.excess.shape == (48, ITERATIONS + 1)
    assert report.terms.excess.dtype == jnp.float32
    assert report.status[1] == jp.Status.INVALID_INPUT
    assert report.holds.tolist() == [seed != 1 for seed in range(48)]


def test_a_reference_that_is_no_limit_of_the_run_is_refused():
    problem = random_problem(0)
    with pytest.raises(ValueError, match="worse than the run"):
        report_of(problem, reference=problem.start)
    with pytest.raises(ValueError, match="where the start image is 0"):
        report_of(problem._replace(start=problem.start * [0, 1, 1, 1, 1]), reference=problem.truth)
    with pytest.raises(ValueError, match="`reference` has shape"):
        report_of(problem, reference=np.ones(3))
    with pytest.raises(ValueError, match="`reference` is negative"):
        report_of(problem, reference=-problem.truth)


def test_discrimination_at_zero_and_near_underflow():
    a, b = np.array([0, 0, 1e-37, 2, 1]), np.array([0, 3, 1e3, 1, 0])
    measure = jax.jit(discrimination)
    np.testing.assert_allclose(measure(a, b, np.array([1, 1, 1, 2, 0])), 1003 + 2 * kl_div(2, 1), rtol=1e-6)
    assert measure(a, b, np.ones(5, int)) == np.inf
