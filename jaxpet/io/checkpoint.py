"""The file in which a solver keeps its state, and the migration of its first version."""

import functools
import hashlib
import json
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Array

from jaxpet._checks import is_sharded
from jaxpet._mapped import slabs
from jaxpet.io.archive import Archive, Arrays, Settings
from jaxpet.io.output import check_writable

Tree = TypeVar("Tree")

_REMEDY = "Delete it to start again, or name another checkpoint."
_FORMAT = Archive("jaxpet_checkpoint", 2, "a solver of jaxpet", _REMEDY)
_VERSION_1_METHODS = {"osem": "OSEM", "mlem": "EM-ML", "map": "SVRG"}
_VERSION_1_NAMES = {
    "image": "run.state",
    "iterations": "run.passes",
    "unexplained_bins": "run.fit.unexplained_bins",
    "state.passes": "run.number",
    "state.state.pace": "run.state.trust",
    "state.state.updates_left": "run.state.passes_to_anchor",
}


class Schedule(NamedTuple):
    """`osem_subsets` are those of the run itself, or of the start image of MAP."""

    subsets: int
    passes: int
    osem_subsets: int


class CheckpointFile:
    """The file of the run with these inputs, which are looked at only if it is read or written.

    Args:
        signature: Gives numbers that stand for the other inputs. `agree` compares two sets of them.
    """

    def __init__(
        self,
        path: Path,
        method: str,
        counts: Any,
        signature: Callable[[], Array],
        agree: Callable[[Any, Array], Any],
        report: Callable[[str], object] | None,
    ) -> None:
        check_writable([path], overwrite=True)
        self.path, self._agree, self._report = path, agree, report
        self._settings = functools.cache(lambda: {"method": method, "counts": _digest(counts)})
        self._signature = functools.cache(signature)
        self._is_whole = True
        self._inherited: Settings = {}

    def read(self) -> Arrays | None:
        """The saved arrays by name, if there is a file. One from another run is refused."""
        if not self.path.exists():
            return None
        settings, arrays = _read(self.path)
        for name, value in self._settings().items():
            self._require(settings.get(name) == value, name)
        self._inherited = settings
        self._is_whole = "signature" in settings
        if self._is_whole:
            self._require(bool(self._agree(np.array(json.loads(settings["signature"])), self._signature())))
        else:
            warnings.warn(
                f"{self.path} is of version 1: its counts and shapes match, but its model was not checked.",
                stacklevel=2,
            )
        return arrays

    def restored(self, arrays: Arrays, like: Tree) -> Tree:
        """`like` with the saved values. Those that version 1 did not have stay as they are."""

        def restore(keys: Any, leaf: Any) -> Any:
            values = arrays.get(_name(keys), None if self._is_whole else leaf)
            self._require(values is not None and values.shape == leaf.shape)
            return jax.device_put(np.asarray(values, leaf.dtype))

        return jax.tree.map_with_path(restore, like)

    def announce(self, text: str) -> None:
        if self._report is not None:
            self._report(
                f"{text}, from {self.path}" + ("" if self._is_whole else "; its model was not checked")
            )

    def write(self, tree: Any) -> None:
        arrays = {_name(keys): np.asarray(leaf) for keys, leaf in jax.tree.leaves_with_path(tree)}
        signature = json.dumps(np.asarray(self._signature()).tolist())
        _FORMAT.write(
            self.path, self._inherited | self._settings() | {"signature": signature}, arrays, overwrite=True
        )

    def _require(self, is_same: bool, what: str = "grid, geometry or corrections, prior or start") -> None:
        if not is_same:
            raise ValueError(f"{self.path} is from a run that differs in its {what}. {_REMEDY}")


def describe_run(method: str, subsets: int, passes: int) -> str:
    return f"{method}, {passes} passes of {subsets} subsets"


def stored_schedule(path: Path) -> Schedule | None:
    """That of a run which began with a file of version 1. Its defaults were not today's."""
    settings = _read(path)[0] if path.exists() else {}
    return Schedule(*json.loads(settings["schedule"])) if "schedule" in settings else None


def _read(path: Path) -> tuple[Settings, Arrays]:
    version, settings, arrays = _FORMAT.read(path)
    if version > 1:
        return settings, arrays
    found = re.search(r"'(osem|mlem|map)'>, subsets=(\d+), iterations=(\d+)", settings.get("method", ""))
    if found is None or "history" not in arrays:
        raise ValueError(f"{path} is damaged: it does not name its method. {_REMEDY}")
    subsets = len(arrays.get("state.state.corrections", range(int(found[2]))))
    schedule = Schedule(subsets, int(found[3]), int(found[2]))
    method = describe_run(_VERSION_1_METHODS[found[1]], schedule.subsets, schedule.passes)
    arrays = {
        _VERSION_1_NAMES.get(name, name.replace("state.state.", "run.state.")): a
        for name, a in arrays.items()
    }
    arrays.setdefault("run.number", arrays["run.passes"])
    return {"method": method, "counts": settings.get("counts", ""), "schedule": json.dumps(schedule)}, arrays


def _name(keys: Any) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator=".")


def _digest(counts: Any) -> str:
    digest = hashlib.sha256(repr(np.shape(counts)).encode())
    # No process need hold all of sharded counts. The signature stands for them.
    array = np.empty(0) if is_sharded(counts) else np.asarray(counts)
    for where in slabs(array, array.ndim - 1):
        digest.update(np.ascontiguousarray(array[where]).data)
    return digest.hexdigest()
