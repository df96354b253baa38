import numpy as np
import pytest
import scipy.ndimage
from quick_compilation import unoptimised  # noqa: F401

import jaxpet as jp

GRID = jp.ImageGrid((24, 24), 14.0)
GEOMETRY = jp.ParallelBeam(views=26, bins=25, bin_mm=14.0, tof=jp.TOF(9, 40.0, 60.0))


@pytest.fixture(scope="module")
def scan():
    phantom = jp.phantoms.nema(GRID)
    timed, lines = jp.projector(GEOMETRY, GRID), jp.projector(GEOMETRY.with_tof(None), GRID)
    true_model = jp.EmissionModel(timed, 200 * jp.attenuation_factors(lines, phantom.mu), 50.0)
    counts = np.random.default_rng(0).poisson(true_model.mean(phantom.activity)).astype(np.float32)
    return phantom, jp.EmissionModel(timed, 200.0, 50.0), counts, lines


@pytest.mark.parametrize("scale", ["total_activity", "tissue"])
@pytest.mark.slow
def test_activity_and_attenuation_are_recovered(scan, scale):
    phantom, model, counts, lines = scan
    water = scipy.ndimage.binary_erosion(phantom.regions["background"])
    known = {scale: phantom.activity.sum() if scale == "total_activity" else water, "support": phantom.mu > 0}
    result = jp.mlaa(model, counts, lines, **known)
    image, truth, mu = map(np.asarray, (result.image, phantom.activity, result.mu))
    for region in water, np.asarray(phantom.regions["sphere_37mm"]):
        assert image[region].mean() == pytest.approx(truth[region].mean(), rel=0.05)
    assert mu[water].mean() == pytest.approx(0.0096, rel=0.05)
    assert mu[phantom.regions["lung"]].mean() < 0.6 * 0.0096
    assert result.history[-1] > result.history[5] > result.history[0]
    empty = jp.mlaa(model, 0 * counts, lines, **known)
    assert empty.status == jp.Status.OK and not np.any(empty.image) and np.isfinite(empty.mu).all()


def test_bad_input_is_named(scan):
    phantom, model, counts, lines = scan
    body, lung = phantom.mu > 0, phantom.regions["lung"]
    for options, message in [
        ({}, "only up to a factor"),
        ({"total_activity": 1.0, "tissue": lung}, "exactly one"),
        ({"tissue": lung}, "outline"),
        ({"tissue": body, "support": lung}, "outside `support`"),
        ({"total_activity": -1.0}, "positive and finite"),
        ({"total_activity": 1.0, "support": phantom.mu}, "not a mask"),
        ({"total_activity": 1.0, "init_mu": -phantom.mu}, "`init_mu` is negative"),
        ({"total_activity": 1.0, "init": np.zeros(GRID.shape)}, "0 everywhere"),
        ({"total_activity": 1.0, "subsets": 27}, "exceeds the 26 views"),
    ]:
        with pytest.raises(ValueError, match=message):
            jp.mlaa(model, counts, lines, **options)
    with pytest.raises(ValueError, match="time-of-flight bins"):
        jp.mlaa(jp.EmissionModel(lines), counts[0], lines, total_activity=1.0)
