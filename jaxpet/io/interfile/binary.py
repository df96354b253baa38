"""The data file, and the keys that images and sinograms share."""

import math
import os
from pathlib import Path

import numpy as np
from jaxtyping import Real

from jaxpet.io.interfile.header import Header, Keys, formatted, plain, write_header
from jaxpet.io.patient import POSITIONS

Values = Real[np.ndarray, "..."]

_KINDS = {"float": "f", "signed integer": "i", "unsigned integer": "u", "short float": "f", "long float": "f"}
_ORIENTATIONS = {"head_in": "HF", "feet_in": "FF", "other": "", "unknown": ""}
_ROTATIONS = {"supine": "S", "prone": "P", "right": "DR", "left": "DL", "other": "", "unknown": ""}
# Smaller files are copied, so that their values cannot change when another program rewrites them.
_MAPPED_BYTES = 2**26
# Larger ones are read-only: Linux refuses a copy-on-write map that exceeds the memory.
_WRITABLE_BYTES = 2**30


def data_file(header: Header) -> tuple[Path, int]:
    """The data file, and the bytes to skip in it."""
    key = header.spelling("data offset in bytes [1]", "data offset in bytes")
    offset = header.integer(key, "0", 0, 2**62)
    path = header.path.parent / header.text("name of data file")
    if not os.path.isfile(path):
        raise FileNotFoundError(
            f"{header.path}: its data file {path} is missing. Put it there, or correct `name of data file`."
        )
    if path.samefile(header.path):
        raise ValueError("This header is a template with no data. `read_geometry` reads its geometry.")
    return path, offset


def read_stored(header: Header, shape: tuple[int, ...]) -> Values:
    """The file's arrays along a first axis, as they lie in it: unscaled, and in its byte order."""
    if plain(header.text("compression", "off")) != "off":
        raise ValueError(
            "The values of compressed Siemens data are not supported, only their geometry. "
            "Decompress the file with Siemens's tools."
        )
    if header.integer("number of time frames", "1", low=0) > 1:
        raise ValueError("Several time frames in one file are not supported. Save each frame on its own.")
    dtype = _dtype(header)
    path, offset = data_file(header)
    # Siemens stores the delayed events after the prompts.
    arrays = header.integer("number of scan data types", "1")
    size, needed = path.stat().st_size, offset + arrays * math.prod(shape) * dtype.itemsize
    if size != needed:
        cause = "is truncated, or the header is wrong" if size < needed else "does not belong to this header"
        raise ValueError(
            f"The data file {path.name} has {size:,} bytes, but the header describes {needed:,}. It {cause}: "
            "check the copy, `matrix size` and `number of bytes per pixel`."
        )
    # Copy-on-write lets a caller change the array without touching the file.
    stored = np.memmap(path, dtype, "c" if size <= _WRITABLE_BYTES else "r", offset, (arrays, *shape))
    return stored if size > _MAPPED_BYTES else np.array(stored)


def scales(header: Header, planes: int = 1) -> list[float]:
    """What the stored numbers are multiplied by: one factor, or one for each of `planes`."""
    key = header.spelling("image scaling factor [1]", "image scaling factor")
    # Some writers put the factor under this key, and others the name of a unit.
    if key not in header and header.text("quantification units", "none")[0] in "+-.0123456789":
        key = "quantification units"
    factors = [float(factor) for factor in header.numbers(key, "1")]
    if len(set(factors)) == 1:
        return factors[:1]
    if len(factors) != planes:
        raise header.fault(key, "one number" + f", or {planes}, one for each plane" * (planes > 1))
    return factors


def decoded_type(stored: Values, factors: list[float]) -> np.dtype:
    """The stored type in this machine's byte order, or a float type if the numbers are scaled."""
    native = stored.dtype.newbyteorder("=")
    return native if factors == [1] or native == np.float64 else np.dtype(np.float32)


def read_position(header: Header) -> str | None:
    stated = header.text("patient orientation", "").upper()
    if stated in POSITIONS:
        return stated
    first = header.choice("patient orientation", _ORIENTATIONS, "unknown")
    side = header.choice("patient rotation", _ROTATIONS, "unknown")
    return (first or "HF") + (side or "S") if first or side else None


def data_path(header_path: Path) -> Path:
    """Where the data of a header that we write go: `.v` beside `.hv`, and `.s` beside `.hs`."""
    path = header_path.with_suffix("." + header_path.suffix[2:])
    formatted(path.name)
    return path


def write_pair(path: Path, values: Values, position: str | None, data_type: str, keys: Keys) -> None:
    """Write the data file, and a header of the common keys followed by `keys`."""
    lying = {}
    if position is not None:
        lying["patient orientation"] = _word_for(_ORIENTATIONS, position[:2])
        lying["patient rotation"] = _word_for(_ROTATIONS, position[2:])
    common = {
        "!imaging modality": "PT",
        "name of data file": data_path(path).name,
        "!version of keys": "STIR6.0",
        "!GENERAL DATA": "",
        **lying,
        "!GENERAL IMAGE DATA": "",
        "!type of data": "PET",
        "imagedata byte order": "LITTLEENDIAN",
        "!PET STUDY (General)": "",
        "!PET data type": data_type,
        "!number format": _word_for(_KINDS, values.dtype.kind),
        "!number of bytes per pixel": values.dtype.itemsize,
    }
    write_header(path, common | keys | {"number of time frames": 1})
    with data_path(path).open("wb") as file:
        for block in values:
            file.write(np.ascontiguousarray(block, values.dtype.newbyteorder("<")).data)


def _dtype(header: Header) -> np.dtype:
    kind = header.choice("number format", _KINDS)
    size = header.integer("number of bytes per pixel")
    if size not in ((4, 8) if kind == "f" else (1, 2, 4, 8)):
        raise header.fault("number of bytes per pixel", "4 or 8 for floats, and 1, 2, 4 or 8 for integers")
    order = header.choice("imagedata byte order", {"LITTLEENDIAN": "<", "BIGENDIAN": ">"}, "BIGENDIAN")
    return np.dtype(f"{order}{kind}{size}")


def _word_for(words: dict[str, str], code: str) -> str:
    return next(word for word in words if words[word] == code)
