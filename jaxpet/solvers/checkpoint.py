"""Where and how often a run saves its state."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxpet._checks import whole_number
from jaxpet.io.checkpoint import CheckpointFile
from jaxpet.models import Model
from jaxpet.solvers.signature import Signature, agree

# By default a checkpoint follows this many bins' worth of passes. An event costs as much as many bins.
_BINS_BETWEEN, _BINS_FOR_AN_EVENT = 1e9, 20


@dataclass(frozen=True)
class Checkpoint:
    """Where a solver saves its state between passes. If the file exists, the same call goes on from it.

    Args:
        path: The file. It is replaced whole each time, and left there when the run ends.
        every: Passes between writes. By default as many as cover 1e9 bins or 5e7 events.
        report: Called with a line of text when a run resumes.
    """

    path: str | os.PathLike[str]
    every: int | None = None
    report: Callable[[str], object] | None = None

    @classmethod
    def of(cls, given: "Checkpoint | str | os.PathLike[str]") -> "Checkpoint":
        if not isinstance(given, Checkpoint | str | os.PathLike):
            raise TypeError(
                f"`checkpoint` is {given!r}. Give a file's path, or `solvers.Checkpoint(path, every)`."
            )
        return given if isinstance(given, Checkpoint) else cls(given)

    def interval(self, model: Model) -> int:
        if self.every is not None:
            return whole_number("every", self.every)
        bins = math.prod(model.data_shape) * (_BINS_FOR_AN_EVENT if model.placement.is_list else 1)
        return math.ceil(_BINS_BETWEEN / max(1, bins))

    def open(self, method: str, counts: Any, signature: Callable[[], Signature]) -> CheckpointFile:
        return CheckpointFile(Path(self.path), method, counts, signature, agree, self.report)
