"""A first-time user's slips get an error that names the remedy, before anything compiles."""

import numpy as np
import pytest

import jaxpet as jp

MODEL, ONES = jp.EmissionModel(jp.MatrixOperator(np.eye(2))), np.ones(2)

SLIPS = {
    "threshold as rule": (lambda: jp.mlem(MODEL, ONES, stop=1e-3), "`stop` is 0.001.*DualityGap"),
    "class as rule": (lambda: jp.mlem(MODEL, ONES, stop=jp.stopping.DualityGap), "`stop` is <class"),
    "name for mlem": (lambda: jp.mlem(MODEL, ONES, record="image"), "`record`.*lambda"),
    "flag for osem": (lambda: jp.osem(MODEL, ONES, 1, record=True), "`record`.*lambda"),
    "name for map": (lambda: jp.map_estimate(MODEL, ONES, None, record="image"), "`record`.*lambda"),
    "class as prior": (lambda: jp.map_estimate(MODEL, ONES, jp.priors.Quadratic), r"Quadratic\(grid"),
    "seed for a study": (lambda: jp.uncertainty.replicate_study(0, MODEL, ONES, jp.mlem), "random.key"),
    "seed for a bootstrap": (lambda: jp.uncertainty.bootstrap(0, MODEL, ONES, jp.mlem), "random.key"),
    "model as image": (lambda: jp.plot.compare(em=MODEL), "`em`.*image that it holds"),
}


@pytest.mark.parametrize("slip", SLIPS)
def test_the_error_names_the_remedy(slip):
    call, remedy = SLIPS[slip]
    with pytest.raises(TypeError, match=remedy):
        call()
