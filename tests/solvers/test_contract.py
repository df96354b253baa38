"""What every solver promises on every kind of data. A new method or layout gets a line here."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from quick_compilation import unoptimised  # noqa: F401

import jaxpet as jp
from jaxpet.io.archive import Archive
from jaxpet.solvers import BSREM, Checkpoint

GRID, TOF = jp.ImageGrid((4, 4), 10.0), jp.TOF(3, 16.0, 20.0)
BEAM = jp.ParallelBeam(13, 7, 8.0)
TRUTH, WEIGHTS = np.random.default_rng(0).uniform(2, 6, (2, *GRID.shape)).astype(np.float32)
PRIOR, ADAM = jp.priors.RelativeDifference(GRID, 2.0, epsilon=0.01), optax.adam(0.05)
PASSES, NEVER = 6, -np.inf


class ByView(jp.MatrixOperator):
    """Stands in for a projector, and compiles faster."""

    view_axis = -2

    def take_views(self, views):
        return jp.LinearOperator.take_views(self, views)


class Data(NamedTuple):
    model: jp.models.Model
    counts: np.ndarray
    lines: jp.LinearOperator | None = None


def binned(operator, lines=None):
    model = jp.EmissionModel(operator, np.linspace(0.5, 1, 7, dtype=np.float32), 30.0)
    return Data(model, np.random.default_rng(1).poisson(model.mean(TRUTH)).astype(np.uint16), lines)


def matrix():
    values = 30 * np.random.default_rng(2).random((3, 13, 7, 16), np.float32) ** 6
    operators = (
        ByView(part.reshape(-1, 16), GRID.shape, part.shape[:-1]) for part in (values, values.sum(0))
    )
    return binned(*operators)


def events():
    model, counts, _ = sinogram()
    hit = np.random.default_rng(3).permutation(counts.size)
    listed = jp.Lines(*(np.reshape(ends, (-1, 2))[hit] for ends in BEAM.endpoints()))
    factors = np.broadcast_to(model.factors, counts.shape).ravel()[hit]
    model = jp.ListModeModel(jp.projector(listed, GRID), model.sensitivity(), factors, 30.0)
    return Data(model, counts.ravel()[hit])


def sinogram():
    return binned(jp.projector(BEAM, GRID))


def on_disk(folder):
    model, counts, lines = matrix()
    for name, values in {"counts": counts, "factors": np.broadcast_to(model.factors, (13, 7))}.items():
        np.save(folder / name, values)
    counts, factors = (np.load(folder / f"{name}.npy", mmap_mode="r") for name in ("counts", "factors"))
    return Data(jp.stream(jp.EmissionModel(model.operator, 1.0, 30.0), factors=factors), counts, lines)


KINDS = {
    "matrix": lambda _: matrix(),
    "sinogram": lambda _: sinogram(),
    "tof": lambda _: binned(jp.projector(BEAM.with_tof(TOF), GRID), jp.projector(BEAM, GRID)),
    "events": lambda _: events(),
    "sharded": lambda _: matrix()._replace(model=jp.shard(matrix().model)),
    "disk": on_disk,
}


@functools.cache
def manuals_method():
    """The example of a new method, as the manual prints it."""
    page = (Path(__file__).parents[2] / "docs" / "contributing.md").read_text(encoding="utf-8")
    source = next(
        block for block in re.findall(r"```python\n(.*?)```", page, re.S) if "solvers.Method" in block
    )
    assert len(source.splitlines()) < 40
    exec(source, names := {"__name__": __name__})
    return names["RelaxedEM"]()


def penalised(method):
    def solve(data, passes, tolerance=0.0, **options):
        return jp.map_estimate(*data[:2], PRIOR, passes, method=method, tolerance=tolerance, **options)

    return solve


def joint(data, passes, init=None, **options):
    """Twice the activity needs attenuation, which keeps `mu` away from its kink at 0."""
    start = np.full(GRID.shape, 0.02) if init is None else None
    return jp.mlaa(*data, passes, init, total_activity=2 * TRUTH.sum(), init_mu=start, **options)


SOLVERS = {
    "mlem": lambda data, passes, **options: jp.mlem(*data[:2], passes, **options),
    "osem": lambda data, passes, **options: jp.osem(*data[:2], None, passes, **options),
    "svrg": penalised(None),
    "bsrem": penalised(BSREM(3)),
    "optax": penalised(ADAM),
    "mlaa": joint,
    "manual": lambda data, passes, **options: jp.solvers.solve(
        manuals_method(), *data[:2], passes, **options
    ),
}
PENALISED = {"svrg", "bsrem", "optax"}
QUICK = {("mlem", "matrix"), ("osem", "disk"), ("svrg", "matrix"), ("manual", "matrix")}


@pytest.fixture(
    params=[
        pytest.param(
            (solver, kind), marks=() if (solver, kind) in QUICK else pytest.mark.slow, id=f"{solver}-{kind}"
        )
        for kind in KINDS
        for solver in SOLVERS
        if solver != "mlaa" or kind not in ("sinogram", "events")
    ]
)
def case(request, tmp_path):
    solver, kind = request.param
    return solver, kind, KINDS[kind](tmp_path)


def record(iterate):
    return {"image": iterate.image, "fit": iterate.log_likelihood}


class AtImage(eqx.Module):
    image: jax.Array

    def __call__(self, iterate):
        return jnp.isclose(iterate.image, self.image, rtol=1e-6).all()


def run(solver, data, passes=PASSES, until=NEVER * TRUTH, **options):
    """All eager runs of a case share one program."""
    return SOLVERS[solver](data, passes, record=record, stop=AtImage(jnp.asarray(until)), **options)


def assert_same(actual, expected, rtol=1e-5):
    for name in ("image", "history", "iterations", "status"):
        check = functools.partial(np.testing.assert_allclose, rtol=rtol, err_msg=name)
        jax.tree.map(check, getattr(actual, name), getattr(expected, name))


def test_record_stop_resume_and_checkpoint(case, tmp_path, monkeypatch, caplog):
    solver, kind, data = case
    whole = run(solver, data)
    images = np.asarray(whole.history["image"])
    assert (whole.status, whole.iterations, len(images)) == (jp.Status.ITERATION_LIMIT, PASSES, PASSES)
    np.testing.assert_array_equal(images[-1], whole.image)
    assert whole.history["fit"][-1] > whole.history["fit"][0]
    if solver != "mlaa":
        np.testing.assert_allclose(
            whole.history["fit"][2], data.model.log_likelihood(data.counts, images[2]), 1e-4
        )
    if kind in ("sharded", "disk"):
        assert_same(whole, run(solver, matrix()), 1e-3)

    assert_same(run(solver, data, 4, init=run(solver, data, 2)), whole)
    with jax.log_compiles():
        caplog.clear()
        stopped = run(solver, data, PASSES + 1, until=images[2])
        resumed = run(solver, data, 1, init=run(solver, data, 5))
        assert not [entry for entry in caplog.records if "Compiling" in entry.getMessage()]
    assert_same(resumed, whole)
    assert (stopped.status, stopped.iterations) == (jp.Status.OK, 3)
    np.testing.assert_array_equal(stopped.history["image"], images[[0, 1, 2, 2, 2, 2, 2]])

    write, said = Archive.write, []
    saved = Checkpoint(tmp_path / "run.checkpoint", 4, said.append)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Archive, "write", lambda *given, **named: write(*given, **named) or 1 / 0)
        run(solver, data, checkpoint=saved)
    assert_same(run(solver, data, checkpoint=saved), whole)
    assert "after pass 4" in said[0]
    with pytest.raises(ValueError, match="differs in its grid, geometry or corrections"):
        run(solver, with_background(data, 1.01), checkpoint=saved)


def with_background(data, scale):
    return data._replace(model=eqx.tree_at(lambda m: m.background, data.model, scale * data.model.background))


def test_progress_jit_vmap_grad_and_statuses(case, capsys):
    solver, _, data = case
    passes, goal = (400, {"tolerance": 1e-3}) if solver in PENALISED else (2, {})
    eager = SOLVERS[solver](data, passes, progress=True, **goal)
    assert re.search(rf"\b[1-9]\d*/{passes if solver in ('mlem', 'optax') else ''}", capsys.readouterr().err)

    def loss(scale):
        result = SOLVERS[solver](with_background(data, scale), passes, progress=True, **goal)
        return (WEIGHTS * result.image).sum(), result

    # A converged image is noisy at the tolerance, and an iterated one has kinks.
    step = 0.2 if solver in PENALISED else 0.02
    run = jax.jit(jax.vmap(jax.value_and_grad(loss, has_aux=True)))
    (values, results), slopes = run(jnp.array([1, 1 + step, 1 - step, -1]))
    assert capsys.readouterr().err == ""
    # A decaying step is too slow for this tolerance, and may then have no derivative.
    assert eager.status == jp.Status.OK or solver == "bsrem"
    assert results.status[0] == eager.status and results.history.shape == (4, passes)
    np.testing.assert_allclose(results.image[0], eager.image, rtol=1e-3)
    assert results.status[3] == jp.Status.INVALID_INPUT and not results.image[3].any() and slopes[3] == 0
    if eager.status == jp.Status.OK or not np.isnan(slopes[0]):
        np.testing.assert_allclose(slopes[0], (values[1] - values[2]) / (2 * step), rtol=1e-2)


def test_a_checkpoint_notices_a_change_outside_its_first_subset(tmp_path):
    (model, counts, _), saved = matrix(), Checkpoint(tmp_path / "run.checkpoint", 1)
    tilted = 30 + np.outer(np.arange(13) % 2, np.linspace(-5, 5, 7))
    level, other = (jp.EmissionModel(model.operator, 1.0, values) for values in (0 * tilted + 30, tilted))
    jp.osem(level, counts, 2, 2, checkpoint=saved)
    with pytest.raises(ValueError, match="corrections"):
        jp.osem(other, counts, 2, 2, checkpoint=saved)
