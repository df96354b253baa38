from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxpet as jp


def result(history, batch=()):
    zeros = np.zeros(batch, int)
    return jp.Reconstruction(np.ones((*batch, 2, 2)), history, zeros, zeros, zeros)


def test_runs_share_a_panel_for_each_quantity_and_count_from_1():
    first, second = (
        {"error": np.array([100.0, 1.0]), "total": np.ones(2)},
        {"error": np.array([3.0, 2.0, 1.0])},
    )
    error, total = jp.plot.history(a=result(first), b=second).axes
    assert (error.get_ylabel(), error.get_yscale(), total.get_yscale()) == ("error", "log", "linear")
    assert [line.get_label() for line in error.lines] == ["a", "b"]
    assert error.lines[1].get_xydata().tolist() == [[1, 3], [2, 2], [3, 1]]


def test_replicates_are_a_median_in_a_band():
    history = -np.outer([1.0, 2.0, 9.0], [100.0, 1.0])
    (panel,) = jp.plot.history(em=result(history, batch=(3,)), ylabel="log-likelihood").axes
    assert panel.lines[0].get_ydata().tolist() == [-200, -2]
    assert (len(panel.collections), panel.get_ylabel()) == (1, "log-likelihood")
    assert panel.get_ylim()[1] < 0


@pytest.mark.parametrize(("limit", "sign"), [(-1200.0, -1), (3e7, -1), (0.2, 1), (0.0, -1)])
def test_late_iterations_can_be_read(limit, sign):
    values = limit + sign * 1e6 / np.arange(1.0, 101) ** 2
    figure = jp.plot.history(em=values, late_failure=np.r_[values[:80], np.nan])
    figure.draw_without_rendering()
    (panel,) = figure.axes
    first, middle, last = (panel.transScale + panel.transLimits).transform(panel.lines[0].get_xydata())[
        [0, 49, 99], 1
    ]
    assert abs(last - middle) > 0.1 and min(first, last) > 0 and max(first, last) < 1
    labels = [label.get_text() for label in panel.get_yticklabels()]
    assert len(set(labels)) == len(labels) > 3


def test_a_solver_names_its_history_and_runs_add_to_given_axes():
    figure, panel = plt.subplots()
    run = SimpleNamespace(history=-1200 - 1e6 / np.arange(1.0, 101) ** 2, history_label="log-likelihood")
    assert jp.plot.history(em=run, ax=panel) is figure
    assert (panel.get_ylabel(), panel.get_yscale()) == ("log-likelihood", "function")
    jp.plot.history(other=np.linspace(-1e6, 1e6), ax=panel)
    assert panel.get_yscale() == "linear"
    assert [line.get_color() for line in panel.lines] == ["C0", "C1"]
    with pytest.raises(ValueError, match="1 axes for 2 recorded"):
        jp.plot.history(em={"a": np.ones(2), "b": np.ones(2)}, ax=panel)


@pytest.mark.parametrize("results", [{}, {"em": result(np.ones((3, 8, 8)))}, {"em": result(np.ones(0))}])
def test_what_is_not_a_curve_is_refused(results):
    with pytest.raises(ValueError, match="history"):
        jp.plot.history(**results)
