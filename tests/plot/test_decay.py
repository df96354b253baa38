import jax
import numpy as np
import pytest
from random_problems import random_problem

import jaxpet as jp
from jaxpet.diagnostics import check_convergence


def test_the_plot_shows_k_times_the_excess_and_every_margin(float64):
    problem = random_problem(0)
    report = jax.device_get(check_convergence(problem.model, problem.counts, 200, problem.start))
    decay, scaled, margins = jp.plot.convergence(report).axes
    (line,) = (line for line in scaled.lines if "excess" in line.get_label())
    np.testing.assert_allclose(line.get_ydata()[:5], np.arange(1, 6) * report.terms.excess[1:6])
    assert (decay.get_xscale(), decay.get_yscale()) == ("log", "log")
    assert len(margins.lines) == len(report.margins)
    with pytest.raises(ValueError, match="batch"):
        jp.plot.convergence(jax.tree.map(lambda leaf: leaf[None], report))
