"""The keys that describe a scanner and its time-of-flight bins.

STIR's keys hold a cylinder with even rings. Any other scanner is written as a table of positions, under
a `Scanner geometry` that STIR does not know, so that it rejects the header and cannot take it for a cylinder.
"""

import dataclasses
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from jaxpet.geometry import TOF, Scanner
from jaxpet.geometry.scanner import PROPERTIES
from jaxpet.geometry.scanners import catalogued
from jaxpet.geometry.tof import MM_PER_PS
from jaxpet.io.interfile.header import CM, Header, Keys, exact, in_units, plain

_PS = Decimal(MM_PER_PS)
_RINGS, _CRYSTALS = "Number of rings", "Number of detectors per ring"
_DIAMETER, _DEPTH = "Inner ring diameter (cm)", "Average depth of interaction (cm)"
_SPACING, _OFFSET, _BIN = "Distance between rings (cm)", "View offset (degrees)", "Default bin size (cm)"
_SHAPE = "Scanner geometry (BlocksOnCylindrical/Cylindrical/Generic)"
# Each with its spelling before STIR 6.
_TOF_BINS = ("Maximum number of (unmashed) TOF time bins", "Number of TOF time bins")
_TOF_WIDTH = ("Size of unmashed TOF time bins (ps)", "Size of timing bin (ps)")
_TOF_FWHM = ("TOF timing resolution (ps)", "Timing resolution (ps)")
_NAME, _RADIUS, _RING_Z = "jaxpet scanner name", "jaxpet radius (mm)", "jaxpet ring z (mm)"
_CRYSTAL_YX = ("jaxpet crystal y (mm)", "jaxpet crystal x (mm)")
# For a scanner whose rings differ: the (z, y, x) of each crystal, from its place in a stack of like rings.
_SHIFTS = "jaxpet crystal offsets (mm)"
_BARE = Scanner.cylinder(radius_mm=1, crystals_per_ring=2, ring_z_mm=[0])


class _Model(NamedTuple):
    """What a header that names its scanner may leave out."""

    name: str
    rings: str | None = None
    crystals: str | None = None
    diameter_cm: str | None = None
    depth_cm: str | None = None
    spacing_cm: str | None = None
    offset_deg: str | None = None
    bin_cm: str | None = None


_MMR = _Model("Siemens mMR", "64", "504", "65.6", "0.7", "0.40625", "0", "0.208626")
_UNNAMED = _Model("", depth_cm="0", offset_deg="0")
_MODELS = {
    **dict.fromkeys(("siemensmmr", "mmr", "2008"), _MMR),
    **dict.fromkeys(("", "unknown", "userdefined"), _UNNAMED),
    "prt-1": _Model("PRT-1", "16", "384", "74.6", "0.7", "0.675", None, "0.31088"),
}


def read_scanner(header: Header) -> Scanner:
    """What the header does not state of a scanner is taken from the catalogue, if that has its name."""
    stated = {name: _read_property(header, name) for name in PROPERTIES if _property_key(name) in header}
    return dataclasses.replace(catalogued(_read_crystals(header)), **stated)


def _property_key(name: str) -> str:
    return "jaxpet " + name.replace("_", " ")


def _read_property(header: Header, name: str) -> Any:
    text = header.text(key := _property_key(name))
    if plain(text) == "none":
        return getattr(_BARE, name)
    numbers = [int(number) if number == int(number) else float(number) for number in header.numbers(key)]
    return numbers if text.startswith("{") or name in ("gaps", "gap_rings") else numbers[0]


def _read_crystals(header: Header) -> Scanner:
    if _RING_Z in header:
        return _read_table(header)
    shape = header.choice(
        _SHAPE, {s: s for s in ("Cylindrical", "BlocksOnCylindrical", "Generic")}, "Cylindrical"
    )
    if shape != "Cylindrical" or "Name of crystal map" in header:
        raise ValueError(
            f"STIR's {shape} scanners of blocks or with a crystal map are not supported, only its cylinders."
        )
    model = _model(header)
    diameter, depth = header.positive(_DIAMETER, model.diameter_cm), header.number(_DEPTH, model.depth_cm)
    if depth < 0:
        raise header.fault(_DEPTH, "at least 0")
    return Scanner.cylinder(
        radius_mm=float((diameter / 2 + depth) * CM),
        crystals_per_ring=header.integer(_CRYSTALS, model.crystals, low=2),
        rings=header.integer(_RINGS, model.rings),
        ring_spacing_mm=float(header.positive(_SPACING, model.spacing_cm) * CM),
        view_offset_deg=float(header.number(_OFFSET, model.offset_deg)),
        name=model.name,
    )


def scanner_name(header: Header) -> str:
    return _model(header).name


def read_arc_bin_mm(header: Header) -> float:
    key = header.spelling("effective central bin size (cm)", _BIN)
    return float(header.positive(key, _model(header).bin_cm) * CM)


def read_tof(header: Header, bins: int) -> TOF:
    mash = header.integer("TOF mashing factor", "1")
    unmashed = header.integer(header.spelling(*_TOF_BINS), str(bins * mash))
    if unmashed // mash != bins:
        raise ValueError(
            f"The data have {bins} TOF bins, but the scanner's {unmashed} mashed by {mash} give "
            f"{unmashed // mash}. Correct `TOF mashing factor`."
        )
    width, fwhm = (header.positive(header.spelling(*keys)) * _PS for keys in (_TOF_WIDTH, _TOF_FWHM))
    return TOF(bins, float(width * mash), float(fwhm))


def tof_keys(tof: TOF | None) -> Keys:
    if tof is None:
        return {}
    width, fwhm = in_units(tof.bin_mm, _PS), in_units(tof.fwhm_mm, _PS)
    return {"TOF mashing factor": 1, _TOF_BINS[0]: tof.bins, _TOF_WIDTH[0]: width, _TOF_FWHM[0]: fwhm}


def scanner_keys(scanner: Scanner, radial_bins: int, arc_bin_mm: float | None) -> Keys:
    keys = _crystal_keys(scanner, radial_bins, arc_bin_mm)
    # Only what a reader would not infer, so that STIR meets no strange keys in the header of a known model.
    name = scanner.name if _RING_Z in keys else _MODELS.get(plain(scanner.name), _Model(scanner.name)).name
    bare = dataclasses.replace(scanner, name=name, **{key: getattr(_BARE, key) for key in PROPERTIES})
    inferred = catalogued(bare)
    for key in PROPERTIES:
        if (value := getattr(scanner, key)) != getattr(inferred, key):
            keys[_property_key(key)] = "none" if value == getattr(_BARE, key) else value
    return keys


def _crystal_keys(scanner: Scanner, radial_bins: int, arc_bin_mm: float | None) -> Keys:
    spacing_mm = _even_spacing_mm(scanner)
    if spacing_mm is None or not scanner.is_cylinder:
        table: Keys = {}
        if not scanner.is_cylinder:
            table |= zip(_CRYSTAL_YX, np.transpose(scanner.ring_yx_mm).tolist(), strict=True)
        if (offsets := scanner.crystal_offsets_mm()) is not None:
            table[_SHIFTS] = offsets.ravel().tolist()
        return {
            _SHAPE: "jaxpet table",
            _NAME: scanner.name,
            _CRYSTALS: scanner.crystals_per_ring,
            _OFFSET: scanner.view_offset_deg,
            _RADIUS: scanner.radius_mm,
            _RING_Z: scanner.ring_z_mm,
            **table,
        }
    # A `Scanner` knows only the sum of radius and depth, but STIR recognises a model by the two.
    model = _MODELS.get(plain(scanner.name), _UNNAMED)
    depth = Decimal(model.depth_cm or 0).min(exact(scanner.radius_mm) / CM / 2)
    bin_mm = arc_bin_mm or round(np.pi * scanner.radius_mm / scanner.crystals_per_ring, 5)
    return {
        "originating system": scanner.name or "userdefined",
        "Scanner parameters": "",
        _RINGS: scanner.rings,
        _CRYSTALS: scanner.crystals_per_ring,
        _DIAMETER: 2 * (in_units(scanner.radius_mm, CM) - depth),
        _DEPTH: depth,
        _SPACING: in_units(spacing_mm, CM),
        _BIN: model.bin_cm or in_units(bin_mm, CM),
        _OFFSET: scanner.view_offset_deg,
        "Maximum number of non-arc-corrected bins": radial_bins,
        "Default number of arc-corrected bins": radial_bins,
        "End scanner parameters": "",
    }


def _model(header: Header) -> _Model:
    name = header.text(header.spelling("originating system", "Scanner type"), "")
    return _MODELS.get(plain(name), _Model(name))


def _even_spacing_mm(scanner: Scanner) -> float | None:
    """The distance between rings, if they are even and centred. Any distance suits a single ring."""
    z, steps = np.array(scanner.ring_z_mm), np.arange(scanner.rings) - (scanner.rings - 1) / 2
    # The innermost ring is a half or one step from the centre, so this division is exact.
    inner = (scanner.rings + 1) // 2
    spacing = float(z[inner] / steps[inner]) if scanner.rings > 1 else 1.0
    return spacing if np.allclose(z, steps * spacing, rtol=0, atol=1e-9) else None


def _read_table(header: Header) -> Scanner:
    rings = Scanner.cylinder(
        radius_mm=float(header.positive(_RADIUS)),
        crystals_per_ring=header.integer(_CRYSTALS, low=2),
        ring_z_mm=[float(z) for z in header.numbers(_RING_Z)],
        view_offset_deg=float(header.number(_OFFSET)),
        name=header.text(_NAME, ""),
    )
    if not any(key in header for key in _CRYSTAL_YX):
        return rings
    y, x = ([float(value) for value in header.numbers(key)] for key in _CRYSTAL_YX)
    if not len(y) == len(x) == rings.crystals_per_ring:
        raise ValueError(
            f"`{_CRYSTAL_YX[0]}` and `{_CRYSTAL_YX[1]}` must list {rings.crystals_per_ring} crystals."
        )
    scanner = dataclasses.replace(rings, ring_yx_mm=tuple(zip(y, x, strict=True)), is_cylinder=False)
    if _SHIFTS not in header:
        return scanner
    offsets = np.array(header.numbers(_SHIFTS), float)
    if offsets.size != scanner.crystals_mm().size:
        raise header.fault(_SHIFTS, "a list of z, y and x for each crystal")
    return dataclasses.replace(scanner, offsets=offsets.tobytes())
