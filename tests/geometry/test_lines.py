import jax
import numpy as np
import pytest

import jaxpet as jp

TOF = jp.TOF(5, 20.0, 30.0)
START, END = np.random.default_rng(0).normal(size=(2, 3, 3))
BINS = np.array([0, 4, 2])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"start": START * [[1], [np.nan], [1]]}, "`start` is NaN or infinite, first in line 1"),
        ({"end": END * [[1], [1], [np.inf]]}, "`end` is NaN or infinite, first in line 2"),
        ({"end": END[:2]}, "Give both ends of every line"),
        ({"start": START[0], "end": END[0]}, r"Reshape it to \(n, 3\)"),
        ({"tof_bin": BINS[:2]}, "there are 3 lines"),
        ({"tof_bin": BINS + 1}, "from 1 to 5, outside the bins 0 to 4"),
        ({"tof_bin": BINS - 2}, "centred on 0, add 2"),
        ({"tof_bin": BINS + 0.5}, "Give integers"),
        ({"tof": None}, "Pass `tof=TOF"),
        ({"tof_mm": np.zeros(3)}, "not both"),
        ({"tof_bin": None, "tof_mm": [0, np.nan, 0]}, "`tof_mm` is NaN"),
        ({"tof_fwhm_mm": [1, 0, 1]}, "`tof_fwhm_mm` has values of 0 or less"),
    ],
)
def test_bad_lines_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        jp.Lines(**{"start": START, "end": END, "tof": TOF, "tof_bin": BINS} | changes)


def test_only_lines_without_their_own_bin_have_a_tof_axis():
    assert jp.Lines(START, END, TOF).shape == (5, 3)
    assert jp.Lines(START, END, TOF, BINS).shape == jp.Lines(START, END, TOF).without_tof().shape == (3,)


def test_a_selection_keeps_each_event_whole():
    events = jp.Lines(START, END, TOF, BINS, tof_fwhm_mm=[1.0, 2.0, 3.0])
    for selection in (slice(1, None), np.array([False, True, True]), np.array([1, 2])):
        some = events[selection]
        np.testing.assert_array_equal(some.end, END[1:])
        assert (list(some.tof_bin), list(some.tof_fwhm_mm)) == ([4, 2], [2, 3])
    with pytest.raises(TypeError, match="slice"):
        events[0]


def test_padding_has_no_counts():
    events = jp.Lines(START, END, tof_mm=np.zeros(3), tof_fwhm_mm=40.0)
    assert events.padded().counts.tolist() == [1, 1, 1, 0]
    assert events[:0].padded(2).counts.tolist() == [0, 0]
    with pytest.raises(ValueError, match="at least 3"):
        events.padded(2)


def test_lists_stack_to_one_length():
    events = jp.Lines(START, END, TOF, BINS)
    stacked = jp.Lines.stack([events, events[:1], events[:0]])
    assert jax.vmap(lambda one: one.counts.sum())(stacked).tolist() == [3, 1, 0]
    assert len(stacked) == 4
    with pytest.raises(ValueError, match="same kind of time of flight"):
        jp.Lines.stack([events, events.without_tof()])
    with pytest.raises(ValueError, match="inside `jax"):
        jp.projector(stacked, jp.ImageGrid((2, 2, 2), 1.0))


def test_a_table_of_crystals_gives_the_lines_between_them():
    scanner = jp.Scanner.from_crystals(START)
    lines = scanner.lines([0, 2], [1, 0])
    np.testing.assert_allclose([lines.start, lines.end], [START[[0, 2]], START[[1, 0]]], atol=1e-6)
    with pytest.raises(ValueError, match="from 0 to 2"):
        scanner.lines([0], [3])
