"""Take simulated scans of the NEMA phantom from files to Bq/mL, and compare the background with the truth.

The scans have attenuation, uneven crystals, gaps, decay, randoms and scatter. The scatter comes from jaxpet's
own simulation, in finer detail and scaled up, so this checks the chain of corrections, not scatter physics.
"""

import tempfile
from pathlib import Path

import jax
import numpy as np
from scipy.ndimage import binary_erosion

import jaxpet as jp
from jaxpet import physics

# The mMR's ring and gaps with half of its rings, which take the middle of the phantom.
SCANNER = jp.Scanner.cylinder(
    radius_mm=335.0, crystals_per_ring=504, rings=32, ring_spacing_mm=4.0625, gaps=range(0, 504, 9)
)
GEOMETRY = jp.SinogramGeometry(SCANNER, radial_bins=240, span=11, mash=2, max_ring_difference=27)
TRUE_GRID = jp.ImageGrid((111, 121, 121), (2.03125, 3.0, 3.0))
GRID = jp.ImageGrid((63, 99, 99), (2.03125, 4.0, 4.0))
BACKGROUND_BQ_PER_ML = 5300.0
DURATION_S = 900.0
SINOGRAMS = ("prompts", "delayed", "uniform")
# Calibration factors: about that of 4 mm crystals in this ring, and one that lets the randoms dominate.
FACTORS = (5e-8, 3e-9)
# Stands for multiple scatter. The correction is not told of it.
SCATTER_EXCESS = 1.25


def cylinder_projection() -> jax.Array:
    """What perfect crystals see of the wide, weightless source that the efficiencies are measured with."""
    grid = jp.ImageGrid((35, 131, 131), 4.0)
    _, y, x = np.ix_(*grid.axes_mm())
    return jp.projector(GEOMETRY, grid)(np.broadcast_to(np.hypot(y, x) < 250, grid.shape))


def expected_counts(phantom: jp.phantoms.Phantom) -> tuple[jax.Array, ...]:
    """Trues and scatter at a calibration of 1, randoms, and the scan of the cylinder."""
    random, live = np.random.default_rng(0), physics.live_crystals(SCANNER)
    crystals = live * random.uniform(0.7, 1.3, live.shape) * (random.random(live.shape) > 0.002)
    pairs = physics.pairs_per_bin(GEOMETRY, crystals / crystals[live].mean())
    projector, activity = jp.projector(GEOMETRY, TRUE_GRID), BACKGROUND_BQ_PER_ML * phantom.activity
    trues = pairs * jp.attenuation_factors(projector, phantom.mu) * projector(activity)
    scatter = pairs * physics.simulate_scatter(activity, phantom.mu, TRUE_GRID, GEOMETRY, detail=1.3)
    singles = 400 * crystals * (1 + 0.2 * np.cos(np.linspace(0, 2 * np.pi, SCANNER.crystals_per_ring)))
    randoms = physics.randoms_from_singles(singles, GEOMETRY, window_ns=5.9, duration_s=DURATION_S)
    return trues, SCATTER_EXCESS * scatter, randoms, pairs * cylinder_projection() / 100


def model_from_files(folder: Path, calibration: physics.Calibration) -> tuple[jp.EmissionModel, np.ndarray]:
    prompts, delayed, uniform = (jp.io.read_sinogram(folder / f"{name}.hs") for name in SINOGRAMS)
    mu = jp.io.read_attenuation(folder / "mu.hv")
    model = jp.pipeline.corrected_model(
        prompts.values,
        prompts.geometry,
        GRID,
        mu=mu.values,
        mu_grid=mu.grid,
        efficiencies=physics.efficiencies_from_scan(uniform.values, uniform.geometry, cylinder_projection()),
        delayed=delayed.values,
        calibration=calibration,
        scatter=physics.EnergyWindow(),
        progress=False,
    )
    return model, np.array(prompts.values)


def main() -> None:
    phantom, random = jp.phantoms.nema(TRUE_GRID), np.random.default_rng(1)
    trues, scatter, randoms, uniform = expected_counts(phantom)
    # 12 mm from any edge, and without the end slices, which see few lines.
    region = binary_erosion(jp.phantoms.nema(GRID).regions["background"], np.ones((13, 7, 7)))

    def error(model: jp.EmissionModel, prompts: np.ndarray) -> str:
        image = np.asarray(jp.osem(model, prompts, subsets=14, iterations=4, progress=False).image)
        return f"{image[region].mean() / BACKGROUND_BQ_PER_ML - 1:+.1%}"

    print(
        "| Trues, scatter, randoms (millions) | Error | With the true randoms and scatter | Without scatter |"
    )
    print("|---|---|---|---|")
    for factor in FACTORS:
        calibration = physics.Calibration(factor, DURATION_S, physics.HALF_LIFE_S["F-18"], start_s=1800.0)
        parts = (calibration.counts_per_unit * trues, calibration.counts_per_unit * scatter, randoms)
        with tempfile.TemporaryDirectory() as folder:
            for name, mean in zip(SINOGRAMS, (sum(parts), randoms, uniform), strict=True):
                jp.io.write_sinogram(
                    Path(folder, f"{name}.hs"), random.poisson(mean).astype(np.int16), GEOMETRY
                )
            jp.io.write_image(Path(folder, "mu.hv"), 10 * phantom.mu, TRUE_GRID)
            model, prompts = model_from_files(Path(folder), calibration)
        backgrounds = (model.background, parts[1] + randoms, randoms)
        errors = [
            error(jp.EmissionModel(model.operator, model.factors, each), prompts) for each in backgrounds
        ]
        print(
            "|",
            ", ".join(f"{part.sum() / 1e6:.1f}" for part in parts),
            "|",
            " | ".join(errors),
            "|",
            flush=True,
        )


if __name__ == "__main__":
    main()
