import math

import jax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxpet.physics import HALF_LIFE_S, Calibration


def test_a_frame_of_one_half_life_that_starts_after_two():
    calibration = Calibration(factor=3.0, duration_s=100.0, half_life_s=100.0, start_s=200.0)
    assert calibration.counts_per_unit == pytest.approx(3 * 100 / 4 * 0.5 / math.log(2), rel=1e-6)


@given(first=st.floats(0.01, 3000), second=st.floats(0.01, 3000), nuclide=st.sampled_from(["C-11", "Ge-68"]))
def test_consecutive_frames_add_up(first, second, nuclide):
    def counts(start, duration):
        return float(Calibration(1.0, duration, HALF_LIFE_S[nuclide], start).counts_per_unit)

    assert counts(0.0, first) + counts(first, second) == pytest.approx(counts(0.0, first + second), rel=1e-5)


def test_the_slope_by_duration_is_the_rate_at_the_end():
    slope = jax.grad(lambda duration: Calibration(2.0, duration, 50.0).counts_per_unit)(100.0)
    assert slope == pytest.approx(2 / 4, rel=1e-5)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"factor": 0.0}, "`factor`"),
        ({"duration_s": -1.0}, "`duration_s`"),
        ({"half_life_s": math.nan}, "`half_life_s`"),
        ({"start_s": math.inf}, "`start_s`"),
        ({"half_life_s": 1.83, "start_s": 3600.0}, "both in seconds"),
    ],
)
def test_bad_values_are_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        Calibration(**arguments)
