"""`jaxpet reconstruct`: from a sinogram to an image and a picture of it."""

import enum
import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import typer
from jaxtyping import ArrayLike

from jaxpet import io, solvers
from jaxpet._checks import check_nonnegative
from jaxpet.cli import picture, terms
from jaxpet.cli.defaults import default_grid, default_iterations, default_subsets
from jaxpet.cli.filters import gaussian, smoothed
from jaxpet.cli.info import describe_geometry, describe_grid, show
from jaxpet.geometry import ImageGrid, ParallelBeam
from jaxpet.io.files import image_files
from jaxpet.io.output import check_writable, staged
from jaxpet.models import EmissionModel
from jaxpet.physics import GaussianBlur
from jaxpet.projectors import projector

# Several times what a total-body scanner needs. More is a slip, such as metres for mm.
_MOST_VOXELS = 10**9


class Algorithm(enum.StrEnum):
    OSEM = "osem"
    MLEM = "mlem"
    MAXENT = "maxent"


def _option(metavar: str, help: str, **settings: Any) -> Any:
    return typer.Option(metavar=metavar, help=help, show_default=False, **settings)


def reconstruct(
    prompts: Annotated[Path, typer.Argument(metavar="PROMPTS", help="The measured counts, as Interfile.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The image: .nii, .nii.gz or .hv.")
    ] = Path("reconstruction.nii.gz"),
    preview: Annotated[
        Path | None, _option("FILE", "Its picture. By default the image's name with .png.")
    ] = None,
    overwrite: picture.Overwrite = False,
    attenuation: Annotated[Path | None, _option("IMAGE", "An attenuation map, on any grid.")] = None,
    attenuation_unit: Annotated[
        Literal["1/cm", "1/mm"] | None,
        _option("1/cm|1/mm", "The map's unit. For Interfile, 1/cm by default."),
    ] = None,
    factors: Annotated[list[str] | None, _option("TERM", "Efficiencies or other factors.")] = None,
    divide_by: Annotated[
        list[str] | None, _option("TERM", "Inverse factors, like STIR's normalisation.")
    ] = None,
    background: Annotated[
        list[str] | None, _option("TERM", "Expected randoms or scatter, in counts.")
    ] = None,
    additive: Annotated[list[str] | None, _option("TERM", "A background that all factors multiply.")] = None,
    resolution_mm: Annotated[str | None, _option("Z,Y,X", "FWHM of the resolution model.")] = None,
    shape: Annotated[str | None, _option("Z,Y,X", "Voxels along each axis.")] = None,
    voxel_mm: Annotated[str | None, _option("Z,Y,X", "The voxel's sides.")] = None,
    center_mm: Annotated[
        str | None, _option("Z,Y,X", "The image's middle, from the scanner's centre.")
    ] = None,
    like: Annotated[Path | None, _option("IMAGE", "Use this image's grid.")] = None,
    algorithm: Annotated[Algorithm, typer.Option(case_sensitive=False, help="The method.")] = Algorithm.OSEM,
    subsets: Annotated[int | None, _option("N", "For osem. By default up to 21.", min=1)] = None,
    iterations: Annotated[
        int | None, _option("N", "For osem and mlem: passes over the data. By default 40 updates.", min=1)
    ] = None,
    smooth_mm: Annotated[str | None, _option("Z,Y,X", "FWHM of a Gaussian filter on the result.")] = None,
) -> None:
    """Reconstruct an image from a sinogram, and save a picture of it.

    \b
    The expected counts are
        attenuation * factors / divide-by * (projection + additive) + background

    A TERM is a sinogram or one number, and its option may be repeated. For Z,Y,X one number stands for all
    three. By default the grid covers the field of view.
    """
    scan = io.read_sinogram(prompts)
    geometry = scan.geometry
    outputs = image_files(output, scan.position)
    preview = preview or output.with_name(re.sub(r"(?i)\.(hv|nii|nii\.gz)$", ".png", output.name))
    picture.prepare(preview)
    check_writable([*outputs, preview], overwrite)

    check_nonnegative(str(prompts), scan.values, "Give the raw prompts, and the randoms with --background.")
    if not scan.values.any():
        raise ValueError(f"{prompts} holds no counts. Check that it is the measured sinogram.")
    subsets, iterations = _schedule(algorithm, subsets, iterations, geometry.views)
    grid = _grid(scan, like, shape, voxel_mm, center_mm)
    resolution, smoothing = (
        _blur("--resolution-mm", resolution_mm, grid),
        _blur("--smooth-mm", smooth_mm, grid),
    )
    if attenuation is None and attenuation_unit is not None:
        raise ValueError("--attenuation-unit needs a map. Give it with --attenuation.")

    weights = terms.product(factors or [], divide_by or [], geometry)
    offset = terms.summed("--background", background or [], geometry)
    inner = terms.summed("--additive", additive or [], geometry)
    if attenuation is not None:
        mu = io.read_attenuation(attenuation, attenuation_unit, position=scan.position)
        weights = weights * terms.survival(attenuation, mu, geometry, grid)
    operator = projector(geometry, grid)
    model = EmissionModel(
        operator if resolution is None else operator @ resolution,
        weights,
        offset + weights * inner if additive else offset,
    )
    # The model holds copies, and clinical sinograms are large.
    del weights, offset, inner

    method = {
        Algorithm.OSEM: f"OSEM, {iterations} iterations of {subsets} subsets",
        Algorithm.MLEM: f"EM-ML, {iterations} iterations",
        Algorithm.MAXENT: "maximum entropy",
    }[algorithm]
    total = float(scan.values.sum(dtype=np.float64))
    counts = f"{total:,.0f} counts in {describe_geometry(geometry)['sinogram']}"
    show({"prompts": counts, "grid": describe_grid(grid), "method": method})
    image = _solve(algorithm, model, scan.values, subsets, iterations).image
    if not image.any():
        raise ValueError("The image is empty: no counts cross the grid. Check the grid and the factors.")
    image = np.asarray(image if smoothing is None else smoothed(image, smoothing), np.float32)

    figure = picture.preview(image, grid, f"{prompts.name}: {method}", total if smoothing is None else None)
    with staged([*outputs, preview], overwrite) as drafts:
        io.write_image(drafts[output], image, grid, position=scan.position)
        picture.save(figure, drafts[preview])
    show({"image": str(output), "picture": str(preview)})


def _schedule(
    algorithm: Algorithm, subsets: int | None, iterations: int | None, views: int
) -> tuple[int, int]:
    if subsets is not None and algorithm != Algorithm.OSEM:
        raise ValueError(f"--subsets is for osem. Leave it out with {algorithm}.")
    if iterations is not None and algorithm == Algorithm.MAXENT:
        raise ValueError("maxent runs until it converges. Leave --iterations out.")
    subsets = subsets or (default_subsets(views) if algorithm == Algorithm.OSEM else 1)
    if subsets > views:
        raise ValueError(f"--subsets {subsets} exceeds the {views} views. Use at most {views}.")
    return subsets, iterations or default_iterations(subsets)


def _solve(
    algorithm: Algorithm, model: EmissionModel, counts: ArrayLike, subsets: int, iterations: int
) -> solvers.Reconstruction:
    if algorithm == Algorithm.MAXENT:
        return solvers.maxent(model, counts)
    if algorithm == Algorithm.MLEM:
        return solvers.mlem(model, counts, iterations)
    return solvers.osem(model, counts, subsets, iterations)


def _grid(
    scan: io.Sinogram, like: Path | None, shape: str | None, voxel_mm: str | None, center_mm: str | None
) -> ImageGrid:
    ndim = 2 if isinstance(scan.geometry, ParallelBeam) else 3
    if like is None:
        grid = default_grid(
            scan.geometry,
            _per_axis("--shape", shape, ndim, int, above=0),
            _per_axis("--voxel-mm", voxel_mm, ndim, float, above=1e-6),
            _per_axis("--center-mm", center_mm, ndim, float),
        )
    elif shape or voxel_mm or center_mm:
        raise ValueError("Give --like, or --shape, --voxel-mm and --center-mm, but not both.")
    elif (grid := io.read_grid(like, position=scan.position)).ndim != ndim:
        raise ValueError(f"--like {like} is {grid.ndim}D, but the prompts need a {ndim}D grid.")
    if math.prod(grid.shape) > _MOST_VOXELS:
        raise ValueError(f"A grid of {describe_grid(grid)} exceeds {_MOST_VOXELS:,} voxels. Use larger ones.")
    return grid


def _blur(option: str, fwhm_mm: str | None, grid: ImageGrid) -> GaussianBlur | None:
    widths = _per_axis(option, fwhm_mm, grid.ndim, float)
    if widths is None:
        return None
    if not 0 <= min(widths) <= max(widths) <= max(grid.size_mm):
        raise ValueError(f"{option} is {fwhm_mm}, but it must lie between 0 and the image's size.")
    return gaussian(grid, widths)


def _per_axis(option: str, text: str | None, ndim: int, kind: type, above: float = -math.inf) -> list | None:
    if text is None:
        return None
    try:
        numbers = [kind(part) for part in text.split(",")]
    except ValueError:
        numbers = []
    if len(numbers) not in (1, ndim) or not all(above < number < 1e9 for number in numbers):
        noun = "positive " * (above >= 0) + ("whole number" if kind is int else "number")
        raise ValueError(f"{option} is {text!r}. Give one {noun}, or {ndim} as {'Z,Y,X'[1 - 2 * ndim :]}.")
    return numbers * (ndim // len(numbers))
