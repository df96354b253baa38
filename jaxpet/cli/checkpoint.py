"""Checkpoints of `jaxpet reconstruct`, from which a run that was killed goes on."""

import functools
import hashlib
import importlib.metadata
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxpet.cli.corrections import Report
from jaxpet.io.archive import Archive, Settings
from jaxpet.models import ListModeModel, Model
from jaxpet.solvers import Reconstruction, Status

_REMEDY = "Delete it to start again, or name another with --checkpoint."
_FORMAT = Archive("jaxpet_checkpoint", 1, "`jaxpet reconstruct`", _REMEDY)
# By default a checkpoint follows this many bins' worth of passes. An event costs as much as many bins.
_BINS_BETWEEN, _BINS_FOR_AN_EVENT = 1e9, 20


@dataclass(frozen=True)
class Checkpoint:
    """The file of one run. `method` describes the solver, and `every` counts the passes between writes."""

    path: Path
    every: int | None
    method: str
    model: Model
    counts: ArrayLike
    report: Report

    @property
    def interval(self) -> int:
        bins = np.size(self.counts) * (_BINS_FOR_AN_EVENT if isinstance(self.model, ListModeModel) else 1)
        return self.every or math.ceil(_BINS_BETWEEN / bins)

    @functools.cached_property
    def settings(self) -> Settings:
        """What decides the image. The model stands for all the options and files that it was made from."""
        return {
            "version of jaxpet": importlib.metadata.version("jaxpet"),
            "method": self.method,
            "counts": _digest(np.shape(self.counts), [self.counts]),
            # A module's repr holds its classes, shapes and static fields.
            "grid, geometry or corrections": _digest(self.model, jax.tree.leaves(self.model)),
        }

    def read(self) -> dict[str, Array] | None:
        """The arrays of the saved result, if there is one."""
        if not self.path.exists():
            return None
        _, settings, arrays = _FORMAT.read(self.path)
        for name, value in self.settings.items():
            if settings.get(name) != value:
                raise ValueError(f"{self.path} is from a run that differs in its {name}. {_REMEDY}")
        self.report("resumed", f"after pass {arrays['iterations']}, from {self.path}")
        return {name: jnp.asarray(values) for name, values in arrays.items()}

    def save_if_due(self, result: Reconstruction, passes: int) -> None:
        """The last of the `passes` needs none, since the image is written next."""
        done = int(result.iterations)
        if done < passes and done % self.interval == 0 and result.status == Status.OK:
            arrays = {_name(keys): np.asarray(leaf) for keys, leaf in jax.tree.leaves_with_path(result)}
            _FORMAT.write(self.path, self.settings, arrays, overwrite=True)

    def run(
        self, solve: Callable[[int, Any], Reconstruction], passes: int, start: Any = None
    ) -> Reconstruction:
        """Call `solve(passes, init)` once for each stretch between two checkpoints."""
        result = None
        if (arrays := self.read()) is not None:
            layout = eqx.filter_eval_shape(lambda: solve(1, start))
            result = jax.tree.map_with_path(lambda keys, _: arrays[_name(keys)], layout)
        while True:
            done = 0 if result is None else int(result.iterations)
            stretch = min(self.interval - done % self.interval, passes - done)
            result = solve(stretch, start if result is None else result)
            if done + stretch == passes or result.status != Status.OK:
                return result
            self.save_if_due(result, passes)


def _name(keys: Any) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator=".")


def _digest(layout: Any, arrays: list[Any]) -> str:
    digest = hashlib.sha256(repr(layout).encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
