import gc
import sys
import weakref
from pathlib import Path

import jax
import numpy as np
import pytest
from devices.problems import GRID, assert_same
from quick_compilation import unoptimised  # noqa: F401

import jaxpet as jp
from jaxpet import _mapped
from jaxpet.physics import host_array
from jaxpet.solvers import iterate

SHAPE = (2, 3, 7, 4)
RNG = np.random.default_rng(0)
FACTORS, BACKGROUND = RNG.uniform(0.5, 1, SHAPE[1:]), RNG.uniform(0, 1, SHAPE)
COUNTS = RNG.poisson(5, SHAPE).astype(np.uint8)


class ByView(jp.MatrixOperator):
    view_axis = -2

    def take_views(self, views):
        return jp.LinearOperator.take_views(self, views)


A = ByView(RNG.random((COUNTS.size, 6), np.float32), out_shape=SHAPE)
MODEL = jp.EmissionModel(A, FACTORS, BACKGROUND)


def mapped(path, values, mode="r"):
    np.save(path, values)
    return np.load(path, mmap_mode=mode)


@pytest.mark.parametrize(("sweep_bytes", "slab_bytes"), [(2**30, 2**27), (1500, 60), (1, 1)])
def test_streaming_gives_the_result_of_osem(tmp_path, monkeypatch, sweep_bytes, slab_bytes):
    monkeypatch.setattr(host_array, "_SWEEP_BYTES", sweep_bytes)
    monkeypatch.setattr(_mapped, "_SLAB_BYTES", slab_bytes)
    counts, expected = mapped(tmp_path / "counts.npy", COUNTS), jp.osem(MODEL, COUNTS, 3, 2)
    terms = {"factors": FACTORS, "background": mapped(tmp_path / "background.npy", BACKGROUND.astype(">f4"))}
    for result in (
        jp.streamed_osem(MODEL, counts, 3, 2),
        jp.streamed_osem(jp.EmissionModel(A), counts, 3, 2, **terms),
    ):
        assert_same(result.image, expected.image)
        assert_same(result.history, expected.history)
        assert (result.status, result.iterations, result.unexplained_bins) == (jp.Status.OK, 2, 0)


def test_each_pass_is_reported_and_can_be_resumed():
    passes = []
    whole = jp.streamed_osem(MODEL, COUNTS, 3, 3, after_pass=passes.append)
    assert [result.iterations for result in passes] == [1, 2, 3]
    resumed = jp.streamed_osem(MODEL, COUNTS, 3, 2, passes[0], progress=True)
    jax.tree.map(np.testing.assert_array_equal, resumed, whole)


def test_changes_to_a_copy_on_write_map_are_kept(tmp_path):
    counts = mapped(tmp_path / "counts.npy", np.zeros_like(COUNTS), "c")
    counts[:] = COUNTS
    assert_same(jp.streamed_osem(MODEL, counts, 3, 2).image, jp.osem(MODEL, COUNTS, 3, 2).image)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_mapped_pages_are_released(tmp_path):
    counts = mapped(tmp_path / "released.npy", COUNTS)

    def resident_kb():
        return int(Path("/proc/self/smaps").read_text().split("released.npy")[1].split("Rss:")[1].split()[0])

    assert counts.any() and resident_kb() > 0
    jp.streamed_osem(MODEL, counts[:], 3, 1)
    assert resident_kb() == 0


def test_mistakes_are_named():
    for message, call in {
        "`counts` is negative": lambda: jp.streamed_osem(MODEL, -1.0 * COUNTS, 3),
        "`background` is NaN": lambda: jp.streamed_osem(MODEL, COUNTS, 3, background=np.nan),
        "does not broadcast": lambda: jp.streamed_osem(MODEL, COUNTS, 3, factors=np.ones(5)),
        "is needed": lambda: jp.streamed_osem(MODEL, COUNTS[1:], 3),
        "exceeds the 7 views": lambda: jp.streamed_osem(MODEL, COUNTS, 8),
        "0 everywhere": lambda: jp.streamed_osem(MODEL, COUNTS, 3, init=np.zeros(6)),
        "streamed already": lambda: jp.shard(jp.stream(MODEL)),
        "traced run cannot save": lambda: jax.jit(
            lambda: jp.streamed_osem(MODEL, COUNTS, 3, after_pass=print)
        )(),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("subsets", [1, 2])
def test_a_scan_too_large_for_the_memory_is_projected_in_pieces(monkeypatch, subsets):
    def record(it):
        return it.log_likelihood, jp.stopping.duality_gap(it)

    expected = jp.osem(MODEL, COUNTS, subsets, 2, record=record)
    monkeypatch.setattr(iterate, "BINS_AT_ONCE", 50)
    # Another type of counts makes another program.
    model, counts = jp.stream(MODEL), COUNTS.astype(np.int16)
    result = jp.osem(model, counts, subsets, 2, record=record)
    assert_same(result.image, expected.image)
    np.testing.assert_allclose(result.history, expected.history, rtol=1e-4)
    program = str(jax.make_jaxpr(lambda: jp.osem(model, counts, subsets, 2))())
    assert "i16[2,3,2,4]" in program and "i16[2,3,4,4]" not in program and "i16[2,3,7,4]" not in program


def test_a_run_keeps_no_array_alive():
    counts = COUNTS.copy()
    jp.streamed_osem(MODEL, counts, 3, 2)
    gone = weakref.ref(counts)
    del counts
    gc.collect()
    assert gone() is None


def test_the_tof_sensitivity_is_the_back_projection_of_every_bin():
    # These bins cover only part of the image, so a projector without time of flight would not do.
    A = jp.projector(jp.ParallelBeam(4, 9, 4.0, tof=jp.TOF(3, 8.0, 12.0)), GRID)
    factors = RNG.uniform(0.5, 1, (4, 9))
    assert_same(jp.EmissionModel(A, factors).sensitivity(), A.T(np.broadcast_to(factors, A.out_shape)))
