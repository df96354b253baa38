"""Train an unrolled network on random phantoms, and compare it with EM at its best.

EM gets every advantage: the same model, and for each scan the stopping point and Gaussian post-filter that
give the highest PSNR against the truth.
"""

import enum
import time
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import typer
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

import jaxpet as jp
from jaxpet.diagnostics import psnr
from jaxpet.io.output import check_writable
from jaxpet.nn.unrolled import Unrolled
from jaxpet.phantoms import Phantom

GRID = jp.ImageGrid((96, 96), voxel_mm=2.25)
PROJECTOR = jp.projector(jp.ParallelBeam(views=96, bins=97, bin_mm=2.25), GRID)
BLURRED = PROJECTOR @ jp.GaussianBlur(GRID, fwhm_mm=4.0)
BACKGROUND_FRACTION = 0.2
TRAINING_COUNTS = (1e5, 1e7)
TRAINING_SEED, TEST_SEED = 0, 1
STEPS_PER_REPORT = 100
EM_STOPS = np.unique(np.geomspace(8, 1000, 50).round().astype(int))
FILTERS_MM = np.array([0, *np.arange(1.5, 6, 0.5), 6, 7, 8, 10])


class Architecture(enum.StrEnum):
    EM = "em"
    PRIMAL_DUAL = "primal-dual"


def simulate(key: PRNGKeyArray, phantom: Phantom, total: ArrayLike) -> tuple[jp.EmissionModel, Array]:
    model = jp.EmissionModel(BLURRED, factors=jp.attenuation_factors(PROJECTOR, phantom.mu))
    model = model.with_total_counts(total, phantom.activity, BACKGROUND_FRACTION)
    return model, model.sample(key, phantom.activity)


def training_psnr(net: Unrolled, key: PRNGKeyArray) -> Array:
    phantom_key, level_key, scan_key = jax.random.split(key, 3)
    phantom = jp.phantoms.random_phantom(phantom_key, GRID)
    low, high = TRAINING_COUNTS
    model, counts = simulate(scan_key, phantom, low * (high / low) ** jax.random.uniform(level_key))
    return psnr(net(model, counts, checkpoint=False).image, phantom.activity)


def train(net: Unrolled, key: PRNGKeyArray, steps: int, batch: int, learning_rate: float) -> Unrolled:
    warm_up = max(1, steps // 50)

    def schedule(step: ArrayLike) -> Array:
        return learning_rate * jnp.minimum((step + 1) / warm_up, 1 - step / steps)

    # Muon orthogonalises the update of each weight matrix. Other parameters get Adam.
    matrices = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=2)
    muon = optax.contrib.muon(
        schedule,
        beta=0.9,
        muon_weight_dimension_numbers=lambda net: jax.tree.map(
            lambda w: matrices if w.ndim == 3 else None, net
        ),
    )
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), muon)

    def loss(net: Unrolled, key: PRNGKeyArray) -> Array:
        return -jax.vmap(training_psnr, (None, 0))(net, jax.random.split(key, batch)).mean()

    def step(state: tuple[Unrolled, PyTree], key: PRNGKeyArray) -> tuple[tuple[Unrolled, PyTree], Array]:
        net, moments = state
        value, gradient = jax.value_and_grad(loss)(net, key)
        updates, moments = optimiser.update(gradient, moments, net)
        return (eqx.apply_updates(net, updates), moments), -value

    # One call for many steps, since each call maps its working memory afresh.
    run = jax.jit(lambda state, keys: jax.lax.scan(step, state, keys))
    state, keys, began = (net, optimiser.init(net)), jax.random.split(key, steps), time.process_time()
    for first in range(0, steps, STEPS_PER_REPORT):
        state, scores = run(state, keys[first : first + STEPS_PER_REPORT])
        score = float(scores.mean())
        print(
            f"step {first + len(scores)}: {score:.2f} dB, {time.process_time() - began:.0f} CPU s", flush=True
        )
    return state[0]


def em_scores(model: jp.EmissionModel, counts: Array, truth: Array) -> Array:
    """The PSNR for each stopping point and filter."""
    sensitivity, filters = model.sensitivity(), [jp.GaussianBlur(GRID, width) for width in FILTERS_MM]

    def go_on(image: Array, iterations: Array) -> tuple[Array, Array]:
        image = jax.lax.fori_loop(
            0, iterations, lambda _, x: jp.em_step(model, counts, x, sensitivity), image
        )
        return image, jnp.stack([psnr(blur(image), truth) for blur in filters])

    return jax.lax.scan(go_on, jp.mlem(model, counts, iterations=0).image, np.diff(EM_STOPS, prepend=0))[1]


@eqx.filter_jit
@eqx.filter_vmap(in_axes=(None, 0, 0, None))
def scores(net: Unrolled, key: PRNGKeyArray, phantom: Phantom, total: Array) -> tuple[Array, Array]:
    model, counts = simulate(key, phantom, total)
    return psnr(net(model, counts).image, phantom.activity), em_scores(model, counts, phantom.activity)


def compare(net: Unrolled, totals: list[float], phantoms: int) -> None:
    phantom_keys, scan_keys = jax.random.split(jax.random.key(TEST_SEED), (2, phantoms + 1))
    drawn = [jp.phantoms.random_phantom(key, GRID) for key in phantom_keys[1:]]
    bare = [Phantom(p.activity, p.mu, GRID, {}) for p in (jp.phantoms.brain(GRID), *drawn)]
    stacked = jax.tree.map(lambda *maps: jnp.stack(maps), *bare)
    print("| Phantom | Counts | Best EM, dB | Its iterations | Its filter, mm | Network, dB | Gain, dB |")
    print("|---|---|---|---|---|---|---|")
    for total in totals:
        learned, table = map(np.asarray, scores(net, scan_keys, stacked, jnp.float32(total)))
        best, choice = table.max(axis=(1, 2)), table.reshape(len(table), -1).argmax(axis=1)
        stops, widths = EM_STOPS[choice // len(FILTERS_MM)], FILTERS_MM[choice % len(FILTERS_MM)]
        for name, rows in ((f"{phantoms} random", slice(1, None)), ("brain", slice(1))):
            print(
                f"| {name} | {total:,.0f} | {best[rows].mean():.2f} | {span(stops[rows], 'd')} | "
                f"{span(widths[rows], 'g')} | {learned[rows].mean():.2f} | "
                f"{summary((learned - best)[rows])} |",
                flush=True,
            )


def span(values: np.ndarray, style: str) -> str:
    return " to ".join(format(value, style) for value in sorted({values.min(), values.max()}))


def summary(gains: np.ndarray) -> str:
    return f"{gains.mean():.2f}" + (f" ({span(gains, '.2f')})" if len(gains) > 1 else "")


def main(
    architecture: Architecture = Architecture.EM,
    steps: int = 2000,
    batch: int = 2,
    learning_rate: float = 0.01,
    phantoms: int = 31,
    counts: list[float] = [1e5, 1e6, 1e7],  # noqa: B006
    load: Path | None = None,
    save: Path | None = None,
    overwrite: bool = False,
) -> None:
    """Train for STEPS, from the weights in LOAD if given, then test on unseen PHANTOMS at these COUNTS."""
    check_writable([save] if save else [], overwrite)
    weights_key, data_key = jax.random.split(jax.random.key(TRAINING_SEED))
    kind = jp.nn.UnrolledEM if architecture == Architecture.EM else jp.nn.LearnedPrimalDual
    net = kind(GRID.ndim, start_iterations=6, start_subsets=24, key=weights_key)
    net = jp.nn.load(load, net) if load else net
    print(
        f"{kind.__name__} with {sum(w.size for w in jax.tree.leaves(net)):,} weights, jax {jax.__version__}"
    )
    if steps:
        net = train(net, data_key, steps, batch, learning_rate)
    if save:
        jp.nn.save(save, net, overwrite=overwrite)
    if phantoms:
        compare(net, counts, phantoms)


if __name__ == "__main__":
    typer.run(main)
