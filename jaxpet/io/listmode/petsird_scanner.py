"""A PETSIRD header's scanner: where its crystals are, how it times them, and how efficient they are.

It has one or more kinds of module, each repeated. A detection bin counts energy windows fastest, then the
crystals of a module, then the modules of its kind.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxpet.geometry import TOF, Scanner
from jaxpet.geometry.tof import FWHM_PER_SIGMA
from jaxpet.io.listmode.base import Integers

_SAME_MM = 0.01
# A kernel this wide is flat along any line.
_UNTIMED_FWHM_MM = 1e5


class Detectors:
    """The crystals in our order: by ring and then around it if they form rings, or else the file's."""

    def __init__(self, information: Any) -> None:
        centres = [_centres_mm(modules) for modules in information.scanner_geometry.replicated_modules]
        self.kinds = len(centres)
        self.per_module = [kind.shape[1] for kind in centres]
        self.energies = [information.event_energy_bin_edges[k].number_of_bins() for k in range(self.kinds)]
        # The gantry's x points right and its y down, like ours, but its z points away from the bed.
        positions = np.concatenate([kind.reshape(-1, 3) for kind in centres])[:, ::-1] * [-1, 1, 1]
        rings = _rings(positions) if self.kinds == 1 else None
        self.has_rings = rings is not None
        order = np.arange(len(positions)) if rings is None else rings.ravel()
        table = positions
        if rings is not None:
            table = positions[rings]
            table[..., 0], table[..., 1:] = table[..., :1].mean(axis=1), table[..., 1:].mean(axis=0)
        self.scanner = Scanner.from_crystals(table, information.model_name)
        sizes = [math.prod(kind.shape[:2]) for kind in centres]
        # For each of our crystals: its kind, and its number among that kind's. And the way back.
        self.kind = np.repeat(np.arange(self.kinds), sizes)[order]
        self.number = np.concatenate([np.arange(size) for size in sizes])[order]
        self._ours = np.split(np.argsort(order), np.cumsum(sizes)[:-1])

    def crystals(self, kind: int, detection_bins: Integers) -> Integers:
        return self._ours[kind][detection_bins // self.energies[kind]]


class Timing:
    """Time-of-flight bins for each pair of kinds. Like ours, they grow from an event's first crystal on."""

    def __init__(self, information: Any) -> None:
        kinds = len(information.scanner_geometry.replicated_modules)
        self.bins, self._first = np.zeros((2, kinds, kinds), int)
        centres, widths, even, windows = [], [], set(), []
        for second, first in itertools.combinations_with_replacement(range(kinds), 2):
            edges = information.tof_bin_edges[first][second].edges.astype(float)
            fwhm_mm, steps = float(information.tof_resolution[first][second]), np.diff(edges)
            self.bins[first, second], self._first[first, second] = len(steps), len(centres)
            centres += list(edges[:-1] + steps / 2)
            # A bin's width adds to the kernel's, as the variance of a uniform distribution.
            spread = np.hypot(fwhm_mm, FWHM_PER_SIGMA * steps / math.sqrt(12))
            widths += list(spread) if len(steps) > 1 else [_UNTIMED_FWHM_MM]
            if len(steps) > 1:
                windows.append(TOF(1, 2 * np.abs(edges).max(), fwhm_mm))
            is_even = len(steps) > 1 and np.ptp(steps) < _SAME_MM and abs(edges[0] + edges[-1]) < _SAME_MM
            even.add(TOF(len(steps), float(steps.mean()), fwhm_mm) if is_even else None)
        self.is_timed = bool(self.bins.max() > 1)
        self.tof: TOF | None = even.pop() if len(even) == 1 else None
        # The range of all events' positions.
        self.window = max(windows, key=lambda tof: tof.bin_mm, default=None)
        self._table = np.array([centres, widths], np.float32)

    def per_event(self, first: Integers, second: Integers, tof_bin: Integers) -> Float[np.ndarray, "2 event"]:
        """The position and the FWHM in mm of events between these kinds."""
        return self._table[:, self._first[first, second] + tof_bin]


class Efficiencies:
    """The file's model for a pair of crystals, summed over energy windows, without its calibration factor."""

    def __init__(self, information: Any, detectors: Detectors) -> None:
        stored, self._detectors = information.detection_efficiencies, detectors
        self._single = []
        for kind, energies in enumerate(detectors.energies):
            values = stored.detection_bin_efficiencies[kind] if stored.detection_bin_efficiencies else []
            shape = (np.count_nonzero(detectors.kind == kind), energies)
            # What the file leaves out counts as 1.
            self._single.append(np.array(values or np.ones(shape), np.float32).reshape(shape))
        self._pairs = {
            (first, second): self._module_pairs(stored, first, second)
            for second, first in itertools.combinations_with_replacement(range(detectors.kinds), 2)
        }

    def __call__(self, start: Integers, end: Integers) -> Float[np.ndarray, " event"]:
        detectors, result = self._detectors, np.zeros(len(start), np.float32)
        kind, number = detectors.kind, detectors.number
        # The file's tables serve the greater kind, or else the greater number, first.
        swapped = np.where(kind[start] == kind[end], number[start] < number[end], kind[start] < kind[end])
        start, end = np.where(swapped, end, start), np.where(swapped, start, end)
        for (first, second), (groups, matrices) in self._pairs.items():
            chosen = np.flatnonzero((kind[start] == first) & (kind[end] == second) & (start != end))
            a, b = number[start[chosen]], number[end[chosen]]
            module_a, crystal_a = np.divmod(a, detectors.per_module[first])
            module_b, crystal_b = np.divmod(b, detectors.per_module[second])
            group = groups[module_a, module_b]
            pair = matrices[group if len(matrices) > 1 else 0, crystal_a, :, crystal_b]
            total = np.einsum("ni,nij,nj->n", self._single[first][a], pair, self._single[second][b])
            result[chosen] = np.where(group < 0, 0, total)
        return result

    def _module_pairs(
        self, stored: Any, first: int, second: int
    ) -> tuple[Int[np.ndarray, "module module"], Float[np.ndarray, "group crystal energy crystal energy"]]:
        """Each module pair's symmetry group, negative if it is not in coincidence, and the groups' values."""
        detectors, kinds = self._detectors, (first, second)
        groups = np.zeros([len(self._single[kind]) // detectors.per_module[kind] for kind in kinds], int)
        for module, row in enumerate(
            stored.module_pair_sgidlut[first][second] if stored.module_pair_sgidlut else []
        ):
            groups[module, : len(row)] = row
        vectors = stored.module_pair_efficiencies_vectors
        matrices = [entry.values for entry in vectors[first][second]] if vectors else []
        shape = [size for kind in kinds for size in (detectors.per_module[kind], detectors.energies[kind])]
        if not matrices:
            return groups, np.broadcast_to(np.float32(1), (1, *shape))
        if groups.max() >= len(matrices):
            raise ValueError(f"symmetry group {groups.max()} has no efficiencies")
        return groups, np.array(matrices, np.float32).reshape(len(matrices), *shape)


def _centres_mm(modules: Any) -> Float[np.ndarray, "module crystal 3"]:
    """The `(x, y, z)` of the middle of each crystal."""

    def matrices(transforms: Sequence[Any]) -> Float[np.ndarray, "n 3 4"]:
        return np.array([transform.matrix for transform in transforms], float)

    crystals = modules.object.detecting_elements
    middle = np.array([(*corner.c, 1) for corner in crystals.object.shape.corners], float).mean(axis=0)
    in_module = matrices(crystals.transforms) @ middle
    return np.einsum("mij,cj->mci", matrices(modules.transforms), np.insert(in_module, 3, 1, axis=1))


def _rings(positions: Float[np.ndarray, "crystal 3"]) -> Int[np.ndarray, "ring crystal"] | None:
    """The crystals by ring and angle, if they make identical closed rings of one layer and an even number."""
    by_z = np.argsort(positions[:, 0], kind="stable")
    count = 1 + np.count_nonzero(np.diff(positions[by_z, 0]) > _SAME_MM)
    if len(positions) % (2 * count):
        return None
    rings = by_z.reshape(count, -1)
    z, y, x = np.moveaxis(positions[rings], -1, 0)
    # A crystal at -y comes first, on whichever side of it rounding puts it.
    angle = (np.arctan2(x, -y) + 1e-4) % (2 * np.pi)
    rings = np.take_along_axis(rings, np.argsort(angle, axis=1), axis=1)
    steps = np.diff(np.sort(angle[0]), append=angle[0].min() + 2 * np.pi)
    radii = np.linalg.norm(positions[rings[0], 1:], axis=1)
    is_one_layer = (np.abs(radii - np.roll(radii, -1)) < 2 * radii * steps).all()
    is_stack = max(np.ptp(z, axis=1).max(), np.ptp(positions[rings, 1:], axis=0).max()) < _SAME_MM
    return rings if is_stack and is_one_layer and steps.max() < np.pi / 4 else None
