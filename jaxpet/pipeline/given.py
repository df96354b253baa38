"""Factors and backgrounds that are given as numbers or as sinogram files."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxpet import io
from jaxpet._checks import check_nonnegative
from jaxpet._mapped import slabs
from jaxpet.geometry import TOF, SinogramGeometry
from jaxpet.geometry.sinogram import Geometry
from jaxpet.io.files import PathLike
from jaxpet.io.summary import describe_acquisition
from jaxpet.physics.host_array import HostArray
from jaxpet.physics.randoms import tof_shares
from jaxpet.physics.terms import MOST_EXPANDED, PerBin, Term, plus, times
from jaxpet.pipeline.matching import averaged_into, same_lines, summed_into
from jaxpet.pipeline.measurement import Measurement
from jaxpet.pipeline.settings import NumberOrFile

# Brings values from their own geometry into another.
Fit = Callable[[np.ndarray, Geometry, Geometry], np.ndarray]

# Headers round their times. A background that is off by this share moves no image.
_SAME_TIME = 0.005
_AT_LEAST_ZERO = "Give finite values of at least 0."


def is_file(term: NumberOrFile) -> TypeGuard[PathLike]:
    return isinstance(term, str | os.PathLike)


def normalisation(path: PathLike, geometry: Geometry) -> PerBin:
    """Each bin's efficiency, crystal pairs included."""
    values = _read("norm", path, geometry, _summed_over_lines)
    if not isinstance(values, Term) and not values.any():
        raise ValueError(f"`norm={path}` is 0 in every bin. Check the file.")
    return values


def product(
    factors: Sequence[NumberOrFile], divisors: Sequence[NumberOrFile], geometry: Geometry, holds_pairs: bool
) -> PerBin | None:
    """The factors over the divisors. A divisor of 0 marks a dead bin, as in STIR.

    If the product `holds_pairs`, as a normalisation does, finer bins add up. Otherwise they are averaged.
    """
    layouts = [io.read_geometry(term) for term in (*factors, *divisors) if is_file(term)]
    finer = [layout for layout in layouts if not same_lines(layout, geometry)]
    if holds_pairs and finer and len(layouts) > 1:
        raise ValueError(
            "Of several sinograms in `factors=` and `divide_by=`, some are not in the bins of the prompts, "
            "and it is unclear which holds the crystal pairs. Give that one with `norm=`."
        )
    fit = _summed_over_lines if holds_pairs else averaged_into
    parts = [_read("factors", term, geometry, fit) for term in factors]
    parts += [_read("divide_by", term, geometry, fit, inverted=True) for term in divisors]
    total = times(*parts) if parts else None
    if total is not None and not isinstance(total, Term) and not total.any():
        raise ValueError("The factors are 0 in every bin. Check `factors=` and `divide_by=`.")
    return total


def background(name: str, terms: Sequence[NumberOrFile], scan: Measurement) -> PerBin | None:
    """Each bin's sum of the terms. A file without time of flight is spread evenly over the TOF bins."""
    geometry, parts = scan.geometry, []
    # An additive term is in the units of a line integral, which does not grow with a bin's crystal pairs.
    fit = functools.partial(averaged_into, adds_tof=True) if name == "additive" else summed_into
    for term in terms:
        values = _read(name, term, geometry, fit, frame=scan.acquisition)
        is_per_line = geometry.tof is not None and 0 < len(values.shape) < len(geometry.shape)
        parts.append(values[None] / np.float32(geometry.shape[0]) if is_per_line else values)
    return plus(*parts) if parts else None


def delayed(path: PathLike, scan: Measurement) -> tuple[Float[np.ndarray, "plane view radial"], float]:
    """The delayed events of each line of the prompts, and the share of the coincidence window they cover."""
    geometry, fit, share = scan.geometry, summed_into, 1.0
    if (tof := io.read_geometry(path).tof) is not None:
        # Bins beyond those of the prompts may lie outside a window that the scanner does not state.
        spare = 0 if geometry.tof is None else tof.bins - geometry.tof.bins * geometry.tof.bin_mm / tof.bin_mm
        beyond = max(0, math.floor(spare / 2 + 0.01))
        kept = dataclasses.replace(tof, bins=tof.bins - 2 * beyond)
        fit, share = functools.partial(_middle_summed_into, beyond=beyond), _share_of_window(kept, geometry)
    return _read("delayed", path, geometry.with_tof(None), fit, frame=scan.acquisition), share


def _middle_summed_into(values: np.ndarray, own: Geometry, geometry: Geometry, beyond: int) -> np.ndarray:
    return summed_into(values[beyond : len(values) - beyond], own, geometry)


def _share_of_window(tof: TOF, geometry: Geometry) -> float:
    """If the scanner states no window, the bins of `geometry` fill it."""
    states_window = isinstance(geometry, SinogramGeometry) and geometry.scanner.coincidence_window_ns
    if geometry.tof is not None and not states_window:
        return tof.bins * tof.bin_mm / (geometry.tof.bins * geometry.tof.bin_mm)
    return float(tof_shares(geometry.with_tof(tof)).mean()) * tof.bins


class _Inverse(Term):
    term: Term

    @property
    def shape(self) -> tuple[int, ...]:
        return self.term.shape

    def on_views(self, views: Int[Array, " view"]) -> Float[Array, "..."]:
        values = self.term.on_views(views)
        return 1 / jnp.where(values > 0, values, jnp.inf)


def _read(
    name: str,
    term: NumberOrFile,
    geometry: Geometry,
    fit: Fit,
    *,
    inverted: bool = False,
    frame: io.Acquisition | None = None,
) -> Any:
    """A number, or a file's values in the bins of `geometry`. The file's times must be `frame`'s."""
    if not is_file(term):
        if (value := np.array(term, np.float32)).ndim:
            raise TypeError(f"`{name}=` takes numbers and files. Give arrays to `corrected_model`.")
        check_nonnegative(f"{name}={value:g}", value, _AT_LEAST_ZERO)
        return _inverse(value) if inverted else value

    label, sinogram = f"{name}={term}", io.read_sinogram(term)
    values, own = sinogram.values, sinogram.geometry
    if frame is not None:
        _check_frame(label, sinogram.acquisition, frame)
    if values.size > MOST_EXPANDED and own.tof and geometry.tof and _same_bins(own, geometry):
        on_disk = HostArray(label, values, geometry.shape)
        return _Inverse(on_disk) if inverted else on_disk
    for where in slabs(values, values.ndim - 1):
        check_nonnegative(label, values[where], _AT_LEAST_ZERO)
    try:
        return fit(_inverse(values) if inverted else values, own, geometry)
    except ValueError as error:
        raise ValueError(f"`{label}`: {error}") from None


def _same_bins(a: Any, b: Any) -> bool:
    return a.shape == b.shape and same_lines(a, b) and math.isclose(a.tof.bin_mm, b.tof.bin_mm, rel_tol=1e-3)


def _inverse(values: np.ndarray) -> np.ndarray:
    return np.float32(1) / np.where(values > 0, values, np.float32(np.inf))


def _summed_over_lines(values: np.ndarray, own: Geometry, geometry: Geometry) -> np.ndarray:
    """Efficiencies add up over a bin's lines, but not over its time-of-flight bins."""
    finer = own.with_tof(own.tof and geometry.tof)
    return summed_into(averaged_into(values, own, finer), finer, geometry)


def _check_frame(label: str, theirs: io.Acquisition, ours: io.Acquisition) -> None:
    if not (ours.duration_s and theirs.duration_s):
        return
    stated = [(ours.duration_s, theirs.duration_s), (ours.start_s, theirs.start_s)]
    if any(abs(a - b) > _SAME_TIME * ours.duration_s for a, b in stated if a is not None and b is not None):
        raise ValueError(
            f"`{label}` is for the frame {describe_acquisition(theirs)['time']}, but the prompts are "
            f"{describe_acquisition(ours)['time']}. Make it for their frame, or correct its header."
        )
