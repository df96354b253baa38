import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxpet as jp

GRID = jp.ImageGrid((32, 33), voxel_mm=(5.0, 4.5), center_mm=(4.0, -3.0))
BEAM = jp.ParallelBeam(views=48, bins=90, bin_mm=2.5, view_offset_deg=10)
VOLUME = jp.ImageGrid((7, *GRID.shape), (20.0, *GRID.voxel_mm), (0.0, *GRID.center_mm))
RINGS = {"rings": 4, "ring_spacing_mm": 40.0}
CYLINDER = jp.Scanner.cylinder(radius_mm=130, crystals_per_ring=160, **RINGS)
POLYGON = jp.Scanner.polygon(radius_mm=130, blocks=10, crystals_per_block=16, crystal_pitch_mm=4.9, **RINGS)
CLOCKWISE = jp.Scanner.from_crystals(POLYGON.crystals_mm()[:, ::-1])


class Unused(jp.LinearOperator):
    """FBP projects nothing, so the tests need no projector."""

    shape: tuple[int, ...]
    in_shape = GRID.shape

    @property
    def out_shape(self):
        return self.shape

    def apply(self, x):
        raise AssertionError


def blob(geometry, grid, center=(25.0, -35.0), sigma=14.0):
    """A Gaussian rod along z, and its exact line integrals."""
    start, end = (np.asarray(points, float) for points in geometry.endpoints())
    (y, x), (along_y, along_x) = (np.moveaxis(p[..., -2:], -1, 0) for p in (start, end - start))
    flat = np.hypot(along_y, along_x)
    distance = ((y - center[0]) * along_x - (x - center[1]) * along_y) / flat
    integrals = np.sqrt(2 * np.pi) * sigma * np.exp(-0.5 * (distance / sigma) ** 2)
    y, x = np.ix_(*grid.axes_mm()[-2:])
    image = np.exp(-((y - center[0]) ** 2 + (x - center[1]) ** 2) / (2 * sigma**2))
    return np.broadcast_to(image, grid.shape), integrals * np.linalg.norm(end - start, axis=-1) / flat


def scan(geometry, integrals, dead=False, seed=0):
    factors, background = np.random.default_rng(seed).uniform(0.2, 1, (2, *integrals.shape))
    factors = np.where(dead, 0, factors)
    return jp.EmissionModel(Unused(geometry.shape), factors, background), factors * integrals + background


@given(st.floats(-30, 30), st.floats(-30, 30), st.sampled_from([1e-10, 1, 1e10]))
def test_recovers_a_blob_anywhere_in_any_unit(y, x, unit):
    truth, integrals = blob(BEAM, GRID, (y, x))
    model, counts = scan(BEAM, integrals)
    model = jp.EmissionModel(model.operator, model.factors * unit, model.background)
    np.testing.assert_allclose(jp.fbp(model, counts, BEAM, GRID).image * unit, truth, atol=0.01)


@pytest.mark.parametrize("scanner", [CYLINDER, POLYGON, CLOCKWISE], ids=["cylinder", "polygon", "clockwise"])
def test_rebins_and_arc_corrects_a_scanner(scanner):
    geometry = jp.SinogramGeometry(scanner, radial_bins=110)
    truth, integrals = blob(geometry, VOLUME)
    np.testing.assert_allclose(jp.fbp(*scan(geometry, integrals), geometry, VOLUME).image, truth, atol=0.02)


def test_each_plane_goes_to_the_slice_of_its_midpoint():
    geometry = jp.SinogramGeometry(CYLINDER, radial_bins=110)
    truth, integrals = blob(geometry, VOLUME)
    midpoints = np.mean(geometry.axial_endpoints(), axis=0)
    image = jp.fbp(*scan(geometry, integrals * (1 + midpoints / 100)[:, None, None]), geometry, VOLUME).image
    np.testing.assert_allclose(image, truth * (1 + VOLUME.axes_mm()[0] / 100)[:, None, None], atol=0.02)


def test_leaves_out_steep_segments_and_fills_the_slices_between_rings():
    geometry = jp.SinogramGeometry(CYLINDER, radial_bins=110)
    truth, integrals = blob(geometry, VOLUME)
    integrals[np.subtract(*geometry.ring_pairs()) != 0] = 1000
    image = jp.fbp(*scan(geometry, integrals), geometry, VOLUME, max_ring_difference=0).image
    np.testing.assert_allclose(image, truth, atol=0.02)


def test_bridges_the_gaps_between_blocks_and_a_dead_view():
    geometry = jp.SinogramGeometry(CYLINDER, radial_bins=110)
    truth, integrals = blob(geometry, VOLUME)
    dead = (np.array(geometry.crystal_pairs())[:, :, 0] % 10 == 0).any(axis=0)
    dead[17] = True
    image = jp.fbp(*scan(geometry, integrals, dead), geometry, VOLUME).image
    np.testing.assert_allclose(image, truth, atol=0.04)


def test_sums_tof_bins_of_a_subset_and_divides_by_the_operators_scale():
    geometry = BEAM.with_tof(jp.TOF(3, 100, 80)).subset(1, 2)
    truth, integrals = blob(geometry, GRID)
    factors = np.random.default_rng(0).uniform(0.2, 1, integrals.shape)
    operator = (2 * Unused(geometry.shape)) @ (3 * jp.GaussianBlur(GRID, 0))
    counts = 6 * factors * integrals * np.array([0.2, 0.5, 0.3])[:, None, None] + 7
    image = jp.fbp(jp.EmissionModel(operator, factors, 7.0), counts, geometry, GRID).image
    np.testing.assert_allclose(image, truth, atol=0.01)


def test_a_sharded_model_keeps_the_operators_scale():
    truth, integrals = blob(BEAM, GRID)
    model = jp.shard(jp.EmissionModel(3 * Unused(BEAM.shape)))
    np.testing.assert_allclose(jp.fbp(model, 3 * integrals, BEAM, GRID).image, truth, atol=0.01)


def test_smoother_windows_keep_the_mean_and_lower_the_noise():
    truth, integrals = blob(BEAM, GRID)
    model, counts = scan(BEAM, integrals)
    noise = np.random.default_rng(1).normal(size=counts.shape)
    spreads = []
    for window, cutoff in [
        ("ramp", 1),
        ("shepp-logan", 1),
        ("cosine", 1),
        ("hamming", 1),
        ("hann", 1),
        ("hann", 0.5),
    ]:
        clean, noisy = (
            jp.fbp(model, data, BEAM, GRID, window=window, cutoff=cutoff).image
            for data in (counts, counts + noise)
        )
        assert clean.sum() == pytest.approx(truth.sum(), rel=0.01)
        spreads.append(float(np.std(noisy - clean)))
    assert (np.diff(spreads) < 0).all()


def test_gradients_match_central_differences(float64):
    rng = np.random.default_rng(2)
    model, counts = scan(BEAM, blob(BEAM, GRID)[1], dead=rng.random(BEAM.shape) < 0.1)
    weights, point = rng.normal(size=GRID.shape), jnp.stack([counts, model.factors, model.background])

    def value(point):
        image = jp.fbp(jp.EmissionModel(model.operator, *point[1:]), point[0], BEAM, GRID).image
        return (image * weights).sum()

    both = jax.jit(jax.value_and_grad(value))
    for argument in np.eye(3):
        step = 1e-6 * point * rng.normal(size=point.shape) * argument[:, None, None]
        difference = (both(point + step)[0] - both(point - step)[0]) / 2
        assert jnp.vdot(both(point)[1], step) == pytest.approx(float(difference), rel=1e-5)


def test_a_bad_replicate_shows_in_its_status():
    model, counts = scan(BEAM, blob(BEAM, GRID)[1])
    result = jax.vmap(lambda counts: jp.fbp(model, counts, BEAM, GRID))(np.stack([counts, counts * np.nan]))
    assert result.status.tolist() == [jp.Status.OK, jp.Status.INVALID_INPUT]
    np.testing.assert_allclose(result.image[0], jp.fbp(model, counts, BEAM, GRID).image, atol=1e-5)
    assert not result.image[1].any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"window": "box"}, ValueError, "Choose one of ramp"),
        ({"cutoff": 0}, ValueError, "Nyquist"),
        ({"grid": VOLUME}, ValueError, "needs a 2D grid"),
        ({"geometry": BEAM.subset(0, 2)}, ValueError, "projector was made from"),
        ({"geometry": GRID, "grid": BEAM}, TypeError, "got EmissionModel, ImageGrid, ParallelBeam"),
        ({"counts": np.ones(3)}, ValueError, "`counts` has shape"),
        ({"counts": np.full(BEAM.shape, np.nan)}, ValueError, "`counts` is NaN"),
        ({"max_ring_difference": -1}, ValueError, "at least 0"),
    ],
)
def test_bad_arguments_name_their_cause(change, error, message):
    model, counts = scan(BEAM, np.ones(BEAM.shape))
    with pytest.raises(error, match=message):
        jp.fbp(**{"model": model, "counts": counts, "geometry": BEAM, "grid": GRID} | change)
