"""A model's factors and background, from the files and numbers on a command line."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from jaxpet import io
from jaxpet._checks import check_nonnegative
from jaxpet.cli.info import describe_geometry
from jaxpet.geometry import ParallelBeam
from jaxpet.geometry.sinogram import Geometry

PerBin = Float[np.ndarray, "..."]

# Headers round lengths to six digits.
_SAME_MM = 0.01


def product(factors: Sequence[str], divisors: Sequence[str], geometry: Geometry) -> PerBin:
    """The factors multiplied, over the divisors. A divisor of 0 marks a dead bin, as in STIR."""
    total = np.ones((), np.float32)
    for term in factors:
        total = total * read("--factors", term, geometry)
    for term in divisors:
        values = read("--divide-by", term, geometry)
        total = total / np.where(values > 0, values, np.inf)
    if not total.any():
        raise ValueError("The factors are 0 in every bin. Check --factors and --divide-by.")
    return total


def summed(option: str, terms: Sequence[str], geometry: Geometry) -> PerBin:
    """The terms added up. A file without time of flight is spread evenly over the TOF bins."""
    total = np.zeros((), np.float32)
    for term in terms:
        values = read(option, term, geometry)
        if geometry.tof is not None and values.ndim == len(geometry.shape) - 1:
            values = values / geometry.tof.bins
        total = total + values
    return total


def is_file(term: str) -> bool:
    try:
        float(term)
    except ValueError:
        return True
    return False


def read(option: str, term: str, geometry: Geometry) -> PerBin:
    """A number, or a sinogram of the same lines as the prompts."""
    if not is_file(term):
        values = np.array(float(term), np.float32)
    else:
        sinogram = io.read_sinogram(term)
        if not _same_lines(sinogram.geometry, geometry):
            ours, theirs = describe_geometry(geometry), describe_geometry(sinogram.geometry)
            differences = [
                f" It has `{text}` where they have `{ours.get(row, 'no ' + row)}`."
                for row, text in theirs.items()
                if text != ours.get(row)
            ]
            raise ValueError(
                f"{option} {term} is not in the geometry of the prompts.{''.join(differences[:1])}"
            )
        values = sinogram.values.astype(np.float32, copy=False)
    check_nonnegative(f"{option} {term}", values, "Give finite values of at least 0.")
    return values


def _same_lines(term: Geometry, prompts: Geometry) -> bool:
    prompts = prompts.with_tof(None) if term.tof is None else prompts
    if type(term) is not type(prompts) or term.shape != prompts.shape:
        return False
    return np.allclose(_landmarks(term), _landmarks(prompts), rtol=0, atol=_SAME_MM)


def _landmarks(geometry: Geometry) -> Float[np.ndarray, " _"]:
    """Lengths in mm that together fix every bin."""
    tof = [geometry.tof.bin_mm] if geometry.tof else []
    if isinstance(geometry, ParallelBeam):
        return np.concatenate([tof, geometry.endpoints()], axis=None)
    return np.concatenate([tof, geometry.transaxial_endpoints(), geometry.axial_endpoints()], axis=None)
