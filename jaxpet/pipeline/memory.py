"""How much memory a reconstruction will need, and how much there is."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jaxpet.geometry import ImageGrid, SinogramGeometry
from jaxpet.geometry.sinogram import Geometry
from jaxpet.physics.terms import MOST_EXPANDED
from jaxpet.pipeline.measurement import Binning
from jaxpet.pipeline.methods import check_settings
from jaxpet.pipeline.settings import Settings
from jaxpet.solvers.iterate import BINS_AT_ONCE
from jaxpet.solvers.subsets import most_subsets_of_views

_FLOAT_BYTES = 4
# Python, JAX and compiled programs.
_PROGRAM_BYTES = 0.5e9
_BYTES_FOR_AN_EVENT = 100
# How many arrays exist at once, of the size of the image and of the bins that are projected together.
_IMAGES = {"osem": 8, "mlem": 8, "map": 16, "maxent": 16}
_PROJECTIONS, _MAXENT_SINOGRAMS = 4, 36


def estimate_memory(
    geometry: Geometry,
    grid: ImageGrid,
    algorithm: str = "osem",
    *,
    subsets: int | None = None,
    events: int | None = None,
    histogram: bool = False,
    corrections: int = 0,
) -> float:
    """About the most bytes that `reconstruct` will hold. It errs on the low side.

    Args:
        geometry: The scan's bins.
        grid: The image's grid.
        algorithm: As in `solve`.
        subsets: Likewise. By default as many as a scan with enough counts gets.
        events: How many there are, if they are reconstructed in list mode.
        histogram: Whether a list is counted into the bins, so that those are in memory and not in a file.
        corrections: How many have a value for each line, as attenuation and a sinogram of factors do.
    """
    check_settings(algorithm)
    bins, usual = math.prod(geometry.shape), most_subsets_of_views(geometry.views)
    subsets = 1 if algorithm in ("mlem", "maxent") else subsets or usual
    # A sinogram's subsets each keep their sensitivity, and a list's share one.
    floats = math.prod(grid.shape) * (_IMAGES[algorithm] + (subsets if events is None else 0))
    lines = min(math.prod(geometry.with_tof(None).shape), MOST_EXPANDED)
    floats += corrections * lines
    if algorithm == "maxent":
        floats += _MAXENT_SINOGRAMS * bins
    elif events is None:
        floats += _PROJECTIONS * min(bins / subsets, BINS_AT_ONCE) + histogram * bins
        # The model's factors, and the counts that are read ahead, at a byte each or more.
        floats += lines + min(bins / _FLOAT_BYTES, MOST_EXPANDED)
    return _PROGRAM_BYTES + _FLOAT_BYTES * floats + _BYTES_FOR_AN_EVENT * (events or 0)


def machine_memory() -> float:
    """The bytes that this process may use: the machine's, or its container's if those are fewer."""
    limits = [math.inf]
    # Windows does not say.
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(ValueError, OSError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


def check_memory(binning: Binning, grid: ImageGrid, settings: Settings) -> None:
    """Refuse a run that cannot fit, and name the changes that would help most."""
    run = {
        "geometry": binning.geometry,
        "grid": grid,
        "algorithm": settings.algorithm,
        "subsets": settings.subsets,
        "events": binning.events if binning.keeps_events else None,
        "histogram": binning.events is not None and not binning.keeps_events,
        "corrections": len(settings.sinogram_files) + bool(settings.attenuation),
    }
    needed, available = estimate_memory(**run), machine_memory()
    # An accelerator holds most of the arrays in a memory of its own.
    available += (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)
    if needed <= available:
        return
    changes = sorted((estimate_memory(**run | change), advice) for advice, change in _changes(run, binning))
    enough = [change for change in changes if change[0] <= available] or changes[:1]
    remedies = "; or ".join(f"{advice} ({size / 1e9:.3g} GB)" for size, advice in enough)
    raise MemoryError(
        f"This run needs about {needed / 1e9:.3g} GB of memory, and the machine has "
        f"{available / 1e9:.3g} GB. It would need less with {remedies}."
    )


def _changes(run: dict[str, Any], binning: Binning) -> Iterator[tuple[str, dict[str, Any]]]:
    """Other settings, each with what it changes in the arguments of `estimate_memory`."""
    geometry, grid = binning.geometry, run["grid"]
    sides = [2 * side for side in grid.voxel_mm]
    coarser = ImageGrid([math.ceil(count / 2) for count in grid.shape], sides)
    yield f"fewer voxels, as from `voxel_mm={','.join(f'{side:.3g}' for side in sides)}`", {"grid": coarser}
    if run["algorithm"] != "osem":
        yield "`algorithm=osem`", {"algorithm": "osem"}
    elif run["events"] is None:
        for subsets in {max(1, geometry.views // views) for views in (4, 32)}:
            yield f"`subsets={subsets}`", {"subsets": subsets}
    if run["events"] is not None:
        yield "half the scan in `frame_s=`", {"events": run["events"] // 2}
    elif run["histogram"] and run["algorithm"] != "maxent":
        yield "`list_mode=True`", {"events": binning.events, "histogram": False}
    if (
        binning.events is not None
        and isinstance(geometry, SinogramGeometry)
        and geometry.scanner.offsets is None
    ):
        mash = next(
            (mash for mash in range(geometry.mash + 1, 9) if geometry.views * geometry.mash % mash == 0), 1
        )
        for advice, merged in (("`span=11`", 1), (f"`span=11` and `mash={mash}`", mash)):
            fewer = SinogramGeometry(
                geometry.scanner, geometry.radial_bins, 11, merged, geometry.max_ring_difference, geometry.tof
            )
            yield advice, {"geometry": fewer, "events": None, "histogram": True}
