import numpy as np
import pytest

import jaxpet as jp
from jaxpet.diagnostics import Comparisons, Frontier

STEPS = np.arange(12.0)
PATH = Comparisons(STEPS / 10, 100 / (STEPS + 1), (STEPS - 4) ** 2, 1 / (STEPS + 2))


def test_each_panel_shows_em_and_the_bounds_that_were_met_in_order():
    found = Comparisons(*np.array([[0.3, 0.9, 0.1], [20, 5, 50], [3, 9, 1], [0.03, 0.09, 0.01]]))
    status = np.array([jp.Status.OK, jp.Status.INFEASIBLE, jp.Status.OK])
    panels = jp.plot.entropy_path(PATH, Frontier(found, status)).axes
    for panel, name in zip(panels, ("from_measure", "from_truth", "from_true_mean"), strict=True):
        em, frontier = panel.lines
        np.testing.assert_allclose(em.get_data(), [PATH.deviance, getattr(PATH, name)])
        np.testing.assert_allclose(frontier.get_data(), [[20, 50], getattr(found, name)[[0, 2]]])
        assert panel.xaxis_inverted()
        assert [label.get_text() for label in panel.texts] == ["0", "1", "10"]


def test_errors_that_are_unknown_or_infinite_get_no_panel():
    figure = jp.plot.entropy_path(PATH._replace(from_truth=STEPS + np.inf, from_true_mean=None))
    assert len(figure.axes) == 1


def test_an_exact_fit_stays_on_the_axis():
    (panel, *_) = jp.plot.entropy_path(PATH._replace(deviance=11 - STEPS)).axes
    assert min(panel.get_xlim()) <= 0


def test_a_batch_is_refused():
    with pytest.raises(ValueError, match="batch"):
        jp.plot.entropy_path(Comparisons(*np.ones((4, 2, 3))))
