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


@pytest.mark.parametrize("results", [{}, {"em": result(np.ones((3, 8, 8)))}, {"em": result(np.ones(0))}])
def test_what_is_not_a_curve_is_refused(results):
    with pytest.raises(ValueError, match="history"):
        jp.plot.history(**results)
