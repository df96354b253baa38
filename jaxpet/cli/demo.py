"""`jaxpet demo`: a simulated brain scan, from phantom to picture."""

from pathlib import Path
from typing import Any

import jax
import typer

from jaxpet import solvers
from jaxpet.cli import picture
from jaxpet.cli.options import Demo
from jaxpet.geometry import ImageGrid, ParallelBeam
from jaxpet.io.output import check_writable, staged
from jaxpet.models import EmissionModel
from jaxpet.physics import GaussianBlur, attenuation_factors
from jaxpet.projectors import projector

_ITERATIONS = 50


def run(options: Demo) -> None:
    counts, overwrite = options.counts, options.overwrite
    output = options.output or _default_name(overwrite)
    picture.prepare(output)
    check_writable([output], overwrite)
    from jaxpet import phantoms, plot

    typer.echo(f"Simulating a brain scan of {counts:,.0f} counts")
    grid = ImageGrid((128, 128), voxel_mm=2.0)
    phantom = phantoms.brain(grid)
    A = projector(ParallelBeam(views=180, bins=129, bin_mm=2.0), grid)
    model = EmissionModel(A @ GaussianBlur(grid, fwhm_mm=4.0), factors=attenuation_factors(A, phantom.mu))
    model = model.with_total_counts(counts, phantom.activity, background_fraction=0.2)
    prompts = model.sample(jax.random.key(options.seed), phantom.activity)

    images: dict[str, Any] = {"Truth": phantom.activity}
    typer.echo("Reconstructing with EM-ML")
    images[f"EM-ML, {_ITERATIONS} iterations"] = solvers.mlem(model, prompts, _ITERATIONS).image
    typer.echo("Reconstructing with maximum entropy")
    images["Maximum entropy"] = solvers.maxent(model, prompts).image

    with staged([output], overwrite) as drafts:
        picture.save(plot.compare(grid, **images), drafts[output])
    typer.echo(f"Saved {output.resolve()}")


def _default_name(overwrite: bool) -> Path:
    path, number = Path("jaxpet-demo.png"), 1
    while path.exists() and not overwrite:
        number += 1
        path = Path(f"jaxpet-demo-{number}.png")
    return path
