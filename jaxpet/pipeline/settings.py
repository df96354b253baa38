"""What a reconstruction from files can be told, and the checks that need no file."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxpet.io.attenuation import Unit
from jaxpet.io.files import PathLike, states_origin
from jaxpet.io.patient import Origin
from jaxpet.pipeline.methods import check_settings

PerAxis = float | Sequence[float]
NumberOrFile = float | PathLike

_LISTS = ("attenuation", "factors", "divide_by", "background", "additive")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The keywords of `reconstruct`. Each is the option of `jaxpet reconstruct` that has its name.

    A switch such as `--no-randoms` is `randoms=False`, `Z,Y,X` is a tuple or one number, and an option that
    may be repeated is a list or one value.
    """

    frame_s: tuple[float, float] | None = None
    list_mode: bool | None = None
    span: int | None = None
    mash: int | None = None
    template: PathLike | None = None

    attenuation: Sequence[PathLike] = ()
    attenuation_unit: Unit | None = None
    kvp: float | None = None
    origin: Origin | None = None

    norm: PathLike | None = None
    crystal_pairs: bool | None = None
    efficiencies: PathLike | None = None
    factors: Sequence[NumberOrFile] = ()
    divide_by: Sequence[NumberOrFile] = ()

    randoms: bool | None = None
    delayed: PathLike | None = None
    scatter: bool = False
    energy_window_kev: tuple[float, float] | None = None
    energy_resolution: float | None = None
    background: Sequence[NumberOrFile] = ()
    additive: Sequence[NumberOrFile] = ()

    calibration: float | None = None
    duration_s: float | None = None
    half_life: float | str | None = None
    delay_s: float | None = None

    resolution_mm: PerAxis | None = None
    shape: int | Sequence[int] | None = None
    voxel_mm: PerAxis | None = None
    center_mm: PerAxis | None = None
    like: PathLike | None = None

    algorithm: str = "osem"
    subsets: int | None = None
    iterations: int | None = None
    beta: float | None = None
    smooth_mm: PerAxis | None = None

    def __post_init__(self) -> None:
        for name in _LISTS:
            value = getattr(self, name)
            values = () if value is None else value if isinstance(value, list | tuple) else (value,)
            object.__setattr__(self, name, tuple(values))
        for name in ("frame_s", "energy_window_kev"):
            ends = getattr(self, name)
            if ends is not None and not (np.shape(ends) == (2,) and 0 <= ends[0] < ends[1]):
                raise self._fault(name, "Give two numbers from 0 up, the smaller first, as in 10,20")
        self._refuse_idle_settings()

    @property
    def sinogram_files(self) -> list[PathLike]:
        """The files of all corrections that have a value for each bin."""
        terms = (self.norm, *self.factors, *self.divide_by, self.delayed, *self.background, *self.additive)
        return [term for term in terms if isinstance(term, str | os.PathLike)]

    def is_given(self, name: str) -> bool:
        """Whether a setting asks for anything."""
        value = getattr(self, name)
        return not (value is None or value is False or (isinstance(value, tuple) and not value))

    def refuse(self, reason: str, *names: str) -> None:
        """Raise if any of these settings was given, rather than ignore it."""
        for name in filter(self.is_given, names):
            raise ValueError(f"`{name}=` {reason}.")

    def per_axis(self, name: str, ndim: int, above: float = -math.inf) -> list[Any] | None:
        """A setting's number for each axis."""
        if (value := getattr(self, name)) is None:
            return None
        numbers, is_whole = np.ravel(value).astype(float), name == "shape"
        in_range = ((above < numbers) & (numbers < 1e9)).all()
        if len(numbers) not in (1, ndim) or not in_range or (is_whole and (numbers % 1).any()):
            noun = "positive " * (above >= 0) + "whole " * is_whole + "number"
            raise self._fault(name, f"Give one {noun}, or {ndim} as {_axes(ndim)}")
        return np.broadcast_to(numbers, ndim).astype(int if is_whole else float).tolist()

    def checked_origin(self, ndim: int) -> Origin | None:
        """The origin, if it suits images of `ndim` axes."""
        origin = self.origin
        if origin is None or (isinstance(origin, str) and origin in ("scanner", "stir", "middle")):
            return origin
        if isinstance(origin, str) or np.shape(origin) != (ndim,) or not np.isfinite(origin).all():
            raise self._fault("origin", f"Give scanner, stir, middle, or {_axes(ndim)} in mm")
        return origin

    def _fault(self, name: str, remedy: str) -> ValueError:
        value = getattr(self, name)
        text = value if isinstance(value, str) else ",".join(f"{number:g}" for number in np.ravel(value))
        return ValueError(f"`{name}=` is {text!r}. {remedy}.")

    def _refuse_idle_settings(self) -> None:
        check_settings(self.algorithm, subsets=self.subsets, iterations=self.iterations, beta=self.beta)
        if not self.attenuation:
            self.refuse("needs a map. Give it with `attenuation=`", "attenuation_unit", "kvp", "scatter")
        if self.origin is not None and all(states_origin(p) for p in (*self.attenuation, self.like) if p):
            raise ValueError("`origin=` is for DICOM and for NIfTI from other programs. Leave it out.")
        if not self.scatter:
            self.refuse("is for `scatter=True`. Give that too", "energy_window_kev", "energy_resolution")
        if self.calibration is None:
            self.refuse(
                "is for `calibration=`. Give that too; 1 will do", "duration_s", "half_life", "delay_s"
            )
        if self.norm is not None:
            self.refuse(
                "would repeat what `norm=` holds. Give one of the two", "efficiencies", "crystal_pairs"
            )
        if self.crystal_pairs is False:
            self.refuse("weighs the crystal pairs. Leave out `crystal_pairs=False`", "efficiencies")
        if self.randoms is False:
            self.refuse("gives the randoms. Leave out `randoms=False`", "delayed")
        if self.template is not None:
            self.refuse("is set by `template=`. Give one of the two", "span", "mash")
        if self.like is not None and any(map(self.is_given, ("shape", "voxel_mm", "center_mm"))):
            raise ValueError("Give `like=`, or `shape=`, `voxel_mm=` and `center_mm=`, but not both.")


def _axes(ndim: int) -> str:
    return ",".join("ZYX"[-ndim:])
