import numpy as np
import pytest

from jaxpet.plot.scans import scale_top


@pytest.mark.parametrize("hot", [1, 100])
def test_neither_a_hot_spot_nor_the_air_sets_the_pictures_scale(hot):
    image = np.random.default_rng(0).uniform(0, 0.005, (40, 40, 40))
    image[10:30, 15:25, 15:25] = 1
    image[20:23, 20:23, 20:23] = hot
    assert scale_top(image) == min(hot, 1.25)
