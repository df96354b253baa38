"""What each command takes. A class's docstring is its command's help."""

import enum
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace output files that exist.")]


class Algorithm(enum.StrEnum):
    OSEM = "osem"
    MLEM = "mlem"
    MAP = "map"
    MAXENT = "maxent"


def _option(metavar: str, help: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, show_default=False, **settings)


def _switch(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, show_default=False)


@dataclass(frozen=True)
class Demo:
    """Simulate a brain scan, reconstruct it and save a picture."""

    output: Annotated[
        Path | None, _option("FILE", "By default jaxpet-demo.png, numbered if it exists.", "--output", "-o")
    ] = None
    counts: Annotated[float, typer.Option(min=1e3, max=1e10, help="The expected number of counts.")] = 2e6
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Chooses the noise.")] = 0
    overwrite: Overwrite = False


@dataclass(frozen=True)
class Info:
    """Describe an image, a sinogram or a list-mode file."""

    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE", help="An Interfile header, NIfTI, PETSIRD, or a DICOM file or folder."
        ),
    ]
    layout_only: Annotated[
        bool, _switch("Do not read the values, as for a template without data.", "--layout-only")
    ] = False


@dataclass(frozen=True)
class Reconstruct:
    """Reconstruct a sinogram or a list-mode file.

    Saves the image, a picture of it and a record of the settings.

    \b
    The expected counts are
        calibration * (norm or crystal pairs) * attenuation * factors / divide-by * (projection + additive)
            + randoms + scatter + background

    A TERM is a sinogram or one number, and its option may be repeated. For Z,Y,X one number stands for all
    three. By default the grid covers the field of view.
    """

    prompts: Annotated[
        Path,
        typer.Argument(metavar="PROMPTS", help="An Interfile sinogram, an mMR list-mode header, or PETSIRD."),
    ]
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The image: .nii, .nii.gz or .hv.")
    ] = Path("reconstruction.nii.gz")
    preview: Annotated[
        Path | None, _option("FILE", "Its picture. By default the image's name with .png.")
    ] = None
    save_randoms: Annotated[Path | None, _option("FILE", "Save the fitted randoms, as a .hs sinogram.")] = (
        None
    )
    save_scatter: Annotated[Path | None, _option("FILE", "Save the scatter estimate likewise.")] = None
    overwrite: Overwrite = False

    frame_s: Annotated[str | None, _option("START,END", "List mode: the seconds of the scan to use.")] = None
    list_mode: Annotated[
        bool | None, _switch("List mode: use the events, or a histogram. By default whichever is cheaper.")
    ] = None
    span: Annotated[int | None, _option("N", "List mode: ring differences in a segment.", min=1)] = None
    mash: Annotated[int | None, _option("N", "List mode: neighbouring views that are merged.", min=1)] = None
    template: Annotated[Path | None, _option("SINOGRAM", "List mode: histogram into this header's bins.")] = (
        None
    )

    attenuation: Annotated[
        list[Path] | None, _option("IMAGE", "A map or a CT, on any grid. Maps add up.")
    ] = None
    attenuation_unit: Annotated[
        Literal["1/cm", "1/mm", "HU"] | None,
        _option("1/cm|1/mm|HU", "Its unit. DICOM states it, and Interfile is in 1/cm.", case_sensitive=False),
    ] = None
    kvp: Annotated[
        float | None, _option("KV", "A CT's tube voltage. By default the file's, or 120.", min=1)
    ] = None
    origin: Annotated[
        str | None,
        _option("PLACE", "The scanner's centre in NIfTI or DICOM: scanner, stir, middle or Z,Y,X."),
    ] = None

    norm: Annotated[Path | None, _option("SINOGRAM", "Each bin's efficiency, crystal pairs included.")] = None
    crystal_pairs: Annotated[
        bool | None, _switch("Weigh bins by their crystal pairs. On unless --norm holds them.")
    ] = None
    efficiencies: Annotated[
        Path | None, _option("FILE", "One for each (ring, crystal), as a .npy array.")
    ] = None
    factors: Annotated[list[str] | None, _option("TERM", "Any further factor of each bin.")] = None
    divide_by: Annotated[list[str] | None, _option("TERM", "Inverse factors, like STIR's normalisation.")] = (
        None
    )

    randoms: Annotated[bool | None, _switch("Fit randoms to the delayed events. On if there are any.")] = None
    delayed: Annotated[Path | None, _option("SINOGRAM", "Delayed events, if PROMPTS does not hold them.")] = (
        None
    )
    scatter: Annotated[bool, _switch("Estimate the scatter. It needs --attenuation.", "--scatter")] = False
    energy_window_kev: Annotated[str | None, _option("LOW,HIGH", "For --scatter. By default the file's.")] = (
        None
    )
    energy_resolution: Annotated[
        float | None, _option("SHARE", "For --scatter: FWHM over 511 keV. By default the file's, or 0.145.")
    ] = None
    background: Annotated[list[str] | None, _option("TERM", "Expected randoms or scatter, in counts.")] = None
    additive: Annotated[list[str] | None, _option("TERM", "A background that all factors multiply.")] = None

    calibration: Annotated[
        float | None, _option("FACTOR", "Gives Bq/mL: a pair's counts a second from 1 Bq/mL along 1 mm.")
    ] = None
    duration_s: Annotated[float | None, _option("S", "For --calibration: by default the file's.")] = None
    half_life: Annotated[
        str | None, _option("S|NUCLIDE", "For --calibration: such as F-18, or none. By default the file's.")
    ] = None
    delay_s: Annotated[
        float | None, _option("S", "For --calibration: correct decay to this long before the scan began.")
    ] = None

    resolution_mm: Annotated[str | None, _option("Z,Y,X", "FWHM of the resolution model.")] = None
    shape: Annotated[str | None, _option("Z,Y,X", "Voxels along each axis.")] = None
    voxel_mm: Annotated[str | None, _option("Z,Y,X", "The voxel's sides.")] = None
    center_mm: Annotated[str | None, _option("Z,Y,X", "The image's middle, from the scanner's centre.")] = (
        None
    )
    like: Annotated[Path | None, _option("IMAGE", "Use this image's grid.")] = None

    algorithm: Annotated[Algorithm, typer.Option(case_sensitive=False, help="The method.")] = Algorithm.OSEM
    subsets: Annotated[
        int | None, _option("N", "For osem. By default from the views and the counts.", min=1)
    ] = None
    iterations: Annotated[
        int | None,
        _option(
            "N", "Passes over the data. By default about 40 updates; map runs until it converges.", min=1
        ),
    ] = None
    beta: Annotated[
        float | None, _option("WEIGHT", "For map: more is smoother. By default 0.003 to 0.01.", min=0)
    ] = None
    checkpoint: Annotated[
        Path | None, _option("FILE", "Resumes a killed run. By default the image's name with .checkpoint.")
    ] = None
    checkpoint_every: Annotated[
        int | None, _option("N", "Passes between checkpoints. By default a billion bins' worth.", min=1)
    ] = None
    smooth_mm: Annotated[str | None, _option("Z,Y,X", "FWHM of a Gaussian filter on the result.")] = None
