"""Regenerate Table 1 of Gelman's paper, beside the printed values.

Run `python scripts/gelman_table.py [--runs 1000]`. The paper states no matrices; these are detector rings.
"""

import argparse
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import jaxpet as jp
from jaxpet.diagnostics import comparisons
from jaxpet.projectors import detector_ring
from jaxpet.solvers import maxent

PAPER_RUNS = 20
# For each number of bins: the detectors, and their radius about the square from -1 to 1.
RINGS = {6: (4, math.sqrt(2)), 12: (8, 4.0), 24: (8, math.sqrt(2))}
# For (image, bins, pixels a side): max-ent's four columns, then maximum likelihood's.
PRINTED = {
    (1, 6, 4): ".13 6.0 .10 .0064   .38 0.0 .15 .0050",
    (1, 6, 8): ".10 6.0 .16 .0061   .29 0.0 .19 .0050",
    (1, 12, 4): ".08 12.0 .12 .0050   .89 4.1 .51 .0034",
    (1, 12, 8): ".06 12.0 .17 .0053   1.43 3.4 1.11 .0037",
    (1, 24, 4): ".16 24.0 .07 .0115   .57 9.3 .28 .0099",
    (1, 24, 8): ".13 24.0 .12 .0117   1.60 2.2 1.35 .0132",
    (2, 6, 4): ".07 6.0 .28 .0067   .30 0.0 .38 .0048",
    (2, 6, 8): ".06 6.0 .29 .0066   .23 0.0 .38 .0048",
    (2, 12, 4): ".19 12.1 .36 .0064   1.21 5.9 .89 .0055",
    (2, 12, 8): ".27 12.1 .49 .0066   2.37 5.3 2.18 .0057",
    (2, 24, 4): ".21 24.0 .19 .0299   .82 11.6 .69 .0411",
    (2, 24, 8): ".14 24.0 .21 .0133   1.69 2.2 1.24 .0152",
}


def true_image(number: int, side: int) -> np.ndarray:
    """A hot centre or one hot pixel, on 4 x 4 pixels that are split evenly for the finer grid."""
    image = np.full((4, 4), 20.0)
    if number == 1:
        image[1:3, 1:3] = 100
    else:
        image[1, 1] = 200
    return np.kron(image, np.ones((side // 4, side // 4))) * (4 / side) ** 2


def ring_model(bins: int, side: int) -> jp.EmissionModel:
    return jp.EmissionModel(detector_ring(jp.ImageGrid((side, side), 2 / side), *RINGS[bins]))


@eqx.filter_jit
def simulate(model: jp.EmissionModel, truth: jax.Array, keys: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The comparisons, with axes (run, estimator, column), and which runs converged."""

    def one_run(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        counts = model.sample(key, truth)
        results = [maxent(model, counts, bound) for bound in (counts.size, 0)]
        columns = [comparisons(model, counts, result.image, truth) for result in results]
        status = jnp.array([result.status for result in results])
        return jnp.array(columns), (status == jp.Status.OK) | (status == jp.Status.INFEASIBLE)

    return jax.vmap(one_run)(keys)


def distance(values: np.ndarray, printed: str) -> float:
    """How many standard errors the printed mean of 20 runs is from ours, beyond its own rounding."""
    excess = abs(values.mean() - float(printed)) - 0.5 * 10.0 ** -len(printed.partition(".")[2])
    error = values.std(ddof=1) * math.sqrt(1 / PAPER_RUNS + 1 / len(values))
    return float(excess / error) if excess > 0 else 0.0


def cell(values: np.ndarray, printed: str) -> str:
    digits = len(printed.partition(".")[2]) + 1
    error, apart = values.std(ddof=1) / math.sqrt(len(values)), distance(values, printed)
    mark = " ✗" if apart > 3 else " †" if apart > 2 else ""
    return f"{values.mean():.{digits}f} ± {error:.{digits}f} ({printed}){mark}"


def main(runs: int) -> None:
    print(f"Means of {runs} runs ± their standard errors, with the printed mean of {PAPER_RUNS} in brackets.")
    print("† marks a difference of 2 to 3 standard errors, as 1 entry in 20 has by chance; ✗ marks more.\n")
    print("| Image | Bins | Grid | Estimator | From measure | Deviance | From truth | From true mean |")
    print("|---" * 8 + "|")
    distances, unconverged = {bins: [] for bins in RINGS}, 0
    for (number, bins, side), row in PRINTED.items():
        keys = jax.random.split(jax.random.key(100 * number + bins), runs)
        values, converged = simulate(ring_model(bins, side), jnp.asarray(true_image(number, side)), keys)
        unconverged += int((~converged).sum())
        printed = np.reshape(row.split(), (2, 4))
        for name, ours, theirs in zip(("max-ent", "ML"), np.moveaxis(values, 0, -1), printed, strict=True):
            distances[bins].append(max(map(distance, ours, theirs)))
            print(f"| {number} | {bins} | {side} x {side} | {name} | {' | '.join(map(cell, ours, theirs))} |")
    print()
    for bins, rows in distances.items():
        failing = sum(apart > 3 for apart in rows)
        print(f"{bins} bins: {failing} of {len(rows)} rows do not match. Largest distance: {max(rows):.1f}.")
    print(f"{unconverged} of {2 * len(PRINTED) * runs} reconstructions did not converge, and are included.")
    print("The paper leaves its matrices unstated, so a row that differs need not be an error in either.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000, help="simulated scans for each case, at least 2")
    arguments = parser.parse_args()
    if arguments.runs < 2:
        parser.error("--runs must be at least 2, for a standard error.")
    main(arguments.runs)
