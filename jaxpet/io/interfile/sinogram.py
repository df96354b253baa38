"""Interfile sinograms: their geometry, and the order in which a file holds its bins."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxpet.geometry import ParallelBeam, Segment, SinogramGeometry
from jaxpet.geometry.sinogram import Geometry
from jaxpet.io.contents import Acquisition, Sinogram
from jaxpet.io.interfile import binary
from jaxpet.io.interfile.header import CM, MOST_ENTRIES, Header, Keys, in_units, plain
from jaxpet.io.interfile.scanner import read_arc_bin_mm, read_scanner, read_tof, scanner_keys, tof_keys

_LOWEST, _HIGHEST = "minimum ring difference per segment", "maximum ring difference per segment"
_PARALLEL_BIN, _PARALLEL_OFFSET = "jaxpet parallel beam bin size (mm)", "View offset (degrees)"
_RADIAL, _VIEW, _AXIAL, _TOF = "tangential coordinate", "view", "axial coordinate", "timing positions"
# In the order of `Acquisition`, each as STIR spells it and then as Siemens does.
_ACQUISITION = (
    ("image relative start time (sec) [1]", "image relative start time (sec)"),
    ("image duration (sec) [1]", "image duration (sec)"),
    ("radionuclide halflife (sec) [1]", "isotope gamma halflife (sec)"),
    ("energy window lower level [1]", "energy window lower level (keV) [1]"),
    ("energy window upper level [1]", "energy window upper level (keV) [1]"),
    ("Energy resolution",),
)


class _Storage(NamedTuple):
    """A geometry, and the order of its parts in a file."""

    geometry: Geometry
    segments: Sequence[Segment]
    tof_bins: Sequence[int]
    views_first: bool = False


def read_geometry(header: Header) -> Geometry:
    return _storage(header).geometry


def read_sinogram(header: Header) -> Sinogram:
    storage = _storage(header)
    geometry, tof_bins = storage.geometry, len(storage.tof_bins)
    stored = binary.read_stored(header, (tof_bins, math.prod(geometry.shape) // tof_bins))
    (factor,) = binary.scales(header)
    has_delayed = len(stored) > 1 and plain(header.text("scan data type description [2]", "")) == "randoms"
    values, *delayed = (_decoded(array, storage, factor) for array in stored[: 1 + has_delayed])
    applied = _corrections(header.text("applied corrections", ""))
    position, acquisition = binary.read_position(header), read_acquisition(header)
    return Sinogram(values, geometry, position, acquisition, *delayed, corrections=applied)


def read_acquisition(header: Header) -> Acquisition:
    def stated(keys: Sequence[str]) -> float | None:
        # STIR writes -1 for what it does not know.
        number = float(header.number(header.spelling(*keys), "-1"))
        return number if number > 0 else None

    duration, half_life, low, high, resolution = map(stated, _ACQUISITION[1:])
    start_key = header.spelling(*_ACQUISITION[0])
    start = float(header.number(start_key)) if header.text(start_key, "") else None
    # A frame may start at 0, or before the time that it is counted from.
    if start == -1 and duration is None:
        start = None
    return Acquisition(start, duration, half_life, (low, high) if low and high else None, resolution)


def siemens_order(segments: Sequence[Segment]) -> list[Segment]:
    """The segments in the order 0, -1, +1, -2, +2, ..."""
    return sorted(segments, key=lambda s: (abs(s.min_difference + s.max_difference), s))


def _decoded(stored: binary.Values, storage: _Storage, factor: float) -> binary.Values:
    geometry, segments, tof_bins, views_first = storage
    views, radial = geometry.shape[-2:]
    dtype = binary.decoded_type(stored, [factor])
    in_order = all(list(order) == sorted(order) for order in (segments, tof_bins)) and not views_first
    values = stored.astype(dtype, copy=factor != 1) if in_order else np.empty(stored.shape, dtype)
    if not in_order:
        sources, targets = (_spans(order, views * radial) for order in (segments, sorted(segments)))
        for source, tof_bin in zip(stored, tof_bins, strict=True):
            for segment in segments:
                block = source[sources[segment]]
                if views_first:
                    block = block.reshape(views, -1, radial).swapaxes(0, 1)
                values[tof_bin, targets[segment]] = block.ravel()
    if factor != 1:
        values *= factor
    return values.reshape(geometry.shape)


def write_sinogram(path: Path, sinogram: Sinogram) -> None:
    geometry = sinogram.geometry
    if len(geometry.view_indices) != geometry.views:
        raise ValueError("Interfile cannot hold a subset of the views. Write the whole sinogram.")
    axes: list[tuple[str, int | list[int]]] = [(_RADIAL, geometry.shape[-1]), (_VIEW, geometry.views)]
    if isinstance(geometry, ParallelBeam):
        keys: Keys = {_PARALLEL_BIN: geometry.bin_mm, _PARALLEL_OFFSET: geometry.view_offset_deg}
    else:
        lowest, highest, planes = zip(*geometry.segments, strict=True)
        axes += [(_AXIAL, list(planes)), ("segment", len(planes))]
        keys = {_LOWEST: lowest, _HIGHEST: highest, "applied corrections": ["None"]}
        keys |= scanner_keys(geometry.scanner, geometry.radial_bins, geometry.arc_bin_mm)
        if geometry.arc_bin_mm is not None:
            keys["applied corrections"] = ["arc correction"]
            keys["effective central bin size (cm)"] = in_units(geometry.arc_bin_mm, CM)
    if geometry.tof is not None:
        axes.append((_TOF, geometry.tof.bins))
    matrix: Keys = {"number of dimensions": len(axes)}
    for axis, (label, size) in reversed(list(enumerate(axes, 1))):
        matrix |= {f"matrix axis label [{axis}]": label, f"!matrix size [{axis}]": size}
    keys = matrix | keys | tof_keys(geometry.tof) | _acquisition_keys(sinogram.acquisition)
    binary.write_pair(path, sinogram.values, sinogram.position, "Emission", keys)


def _acquisition_keys(acquisition: Acquisition) -> Keys:
    start, duration, half_life, window, resolution = dataclasses.astuple(acquisition)
    values = (start, duration, half_life, *(window or (None, None)), resolution)
    # STIR needs each count before the keys that it counts.
    counts = {"number of time frames": 1} | ({"number of energy windows": 1} if window else {})
    counts |= {"Reference energy (in keV)": 511} if resolution else {}
    return counts | {
        keys[0]: value for keys, value in zip(_ACQUISITION, values, strict=True) if value is not None
    }


def _spans(segments: Sequence[Segment], plane_size: int) -> dict[Segment, slice]:
    """Where each segment lies when they follow one another in this order."""
    edges = plane_size * np.cumsum([0, *(segment.planes for segment in segments)])
    return dict(zip(segments, map(slice, edges[:-1], edges[1:]), strict=True))


def _storage(header: Header) -> _Storage:
    if header.is_listmode:
        raise ValueError(
            "This is list mode, but a sinogram is needed here. Histogram it with `read_listmode`."
        )
    if not header.is_sinogram:
        raise ValueError("This is an image, but a sinogram is needed here.")
    if header.is_siemens:
        return _siemens_storage(header)
    return _parallel_storage(header) if _PARALLEL_BIN in header else _stir_storage(header)


def _stir_storage(header: Header) -> _Storage:
    ndim = header.integer("number of dimensions", low=4, high=5)
    views_first = header.choice("matrix axis label [3]", {_VIEW: True, _AXIAL: False})
    middle = (_AXIAL, _VIEW) if views_first else (_VIEW, _AXIAL)
    size = _size_keys(header, (_RADIAL, *middle, "segment", _TOF)[:ndim])
    count = header.integer(size["segment"])
    lists = {key: header.integers(key, low=-MOST_ENTRIES) for key in (_LOWEST, _HIGHEST, size[_AXIAL])}
    for key, entries in lists.items():
        if len(entries) != count:
            raise header.fault(key, f"a list with one entry for each of the {count} segments")
    segments = [Segment(*entries) for entries in zip(*lists.values(), strict=True)]

    bins = header.integer(size[_TOF]) if ndim == 5 else 1
    has_tof = ndim == 5 and (bins > 1 or header.integer("TOF mashing factor", "0", low=0) > 0)
    numbers = header.integers("TOF bin order", low=-bins) if "TOF bin order" in header else None
    tof_bins = range(bins) if numbers is None else [number + bins // 2 for number in numbers]
    if sorted(tof_bins) != list(range(bins)):
        raise header.fault("TOF bin order", f"a list of each bin from {-(bins // 2)} to {(bins - 1) // 2}")

    scanner, views = read_scanner(header), header.integer(size[_VIEW])
    mash, rest = divmod(scanner.crystals_per_ring, 2 * views)
    geometry = SinogramGeometry(
        scanner,
        header.integer(size[_RADIAL]),
        mash=1 if rest else mash,
        views=views if rest else None,
        tof=read_tof(header, bins) if has_tof else None,
        # The key has no default: STIR takes its absence for arc correction, and people for none.
        arc_bin_mm=_arc_bin_mm(header, header.text("applied corrections")),
        segments=sorted(segments),
    )
    return _Storage(geometry, segments, tof_bins, views_first)


def _siemens_storage(header: Header) -> _Storage:
    if header.integer("number of TOF time bins", "1") > 1:
        raise ValueError("Siemens's time-of-flight sinograms are not supported. Convert the file with STIR.")
    size = _size_keys(header, ("bin", "projection", "plane"))
    geometry = SinogramGeometry(
        read_scanner(header),
        header.integer(size["bin"]),
        span=header.integer("axial compression"),
        max_ring_difference=header.integer("maximum ring difference", low=0),
        arc_bin_mm=_arc_bin_mm(header, header.text("applied corrections", "")),
        views=header.integer(size["projection"]),
    )
    segments = siemens_order(geometry.segments)
    if header.integers("segment table") != [segment.planes for segment in segments]:
        raise header.fault("segment table", "what `axial compression` and `maximum ring difference` give")
    if header.integer(size["plane"]) != geometry.planes:
        raise header.fault(size["plane"], f"{geometry.planes}, the sum of `segment table`")
    return _Storage(geometry, segments, [0])


def _parallel_storage(header: Header) -> _Storage:
    ndim = header.integer("number of dimensions", low=2, high=3)
    size = _size_keys(header, (_RADIAL, _VIEW, _TOF)[:ndim])
    tof = read_tof(header, header.integer(size[_TOF])) if ndim == 3 else None
    bin_mm, offset_deg = float(header.positive(_PARALLEL_BIN)), float(header.number(_PARALLEL_OFFSET))
    geometry = ParallelBeam(
        header.integer(size[_VIEW]), header.integer(size[_RADIAL]), bin_mm, tof, offset_deg
    )
    return _Storage(geometry, [], range(tof.bins if tof else 1))


def _size_keys(header: Header, labels: Sequence[str]) -> dict[str, str]:
    """Check that the axes have these labels, fastest first, and return the key of each one's size."""
    for axis, label in enumerate(labels, 1):
        header.choice(f"matrix axis label [{axis}]", {label: label}, label)
    return {label: f"matrix size [{axis}]" for axis, label in enumerate(labels, 1)}


def _corrections(listed: str) -> frozenset[str]:
    return frozenset(plain(listed).strip("{}").split(",")) - {"", "none"}


def _arc_bin_mm(header: Header, corrections: str) -> float | None:
    corrected = {"arccorrection", "arccorrected"} & _corrections(corrections)
    return read_arc_bin_mm(header) if corrected else None
