"""Short descriptions of values, for `repr`."""

import enum
import textwrap
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxpet._checks import is_traced

_LINE_WIDTH = 100
_MOST_LISTED = 6
# A clinical image is below this, and its range takes some milliseconds.
_MOST_READ = 2**25


def describe(value: Any, names: type[enum.Enum] | None = None) -> str:
    """Numbers as they are, or by their `names`; large arrays by shape and range; long sequences in part."""
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return _describe_array(value, names)
    if names is not None and isinstance(value, int):
        value = next((member for member in names if member.value == value), value)
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, dict):
        return listing("{", [f"{key!r}: {describe(item)}" for key, item in value.items()], "}")
    if isinstance(value, tuple) and (fields := getattr(value, "_fields", None)):
        items = [f"{name}={describe(item)}" for name, item in zip(fields, value, strict=True)]
        return listing(f"{type(value).__name__}(", items, ")")
    if isinstance(value, tuple | list):
        if len(value) > _MOST_LISTED:
            items = [describe(value[0], names), f"... {len(value) - 1} more"]
        else:
            items = [describe(item, names) for item in value]
        return listing("[", items, "]") if isinstance(value, list) else listing("(", items, ")")
    if type(value).__repr__ is eqx.Module.__repr__:
        # Equinox's layers take a line for each setting.
        return f"{type(value).__name__}(...)"
    if isinstance(value, bytes):
        return f"<{len(value)} bytes>"
    return getattr(value, "__name__", None) or repr(value)


def listing(opening: str, items: list[str], closing: str) -> str:
    """Items between brackets: on one line if they fit, and otherwise on one each."""
    line = f"{opening}{', '.join(items)}{closing}"
    if len(line) <= _LINE_WIDTH and "\n" not in line:
        return line
    return "\n".join([opening, *(textwrap.indent(f"{item},", "  ") for item in items), closing])


def _describe_array(array: Any, names: type[enum.Enum] | None) -> str:
    kind = f"{array.dtype}[{', '.join(map(str, array.shape))}]"
    if is_traced(array):
        return f"traced {kind}"
    if not _is_cheap_to_read(array):
        return kind
    values = np.asarray(array)
    if values.ndim <= 1 and values.size <= _MOST_LISTED:
        return describe(values.tolist(), names)
    if names is not None or values.dtype == bool:
        codes, counts = np.unique(values, return_counts=True)
        tally = (f"{n} {describe(code, names)}" for code, n in zip(codes.tolist(), counts, strict=True))
        return f"{kind} of {', '.join(tally)}"
    low, high = values.min().item(), values.max().item()
    return f"{kind} with NaN" if np.isnan(low) else f"{kind} from {describe(low)} to {describe(high)}"


def _is_cheap_to_read(array: Any) -> bool:
    if isinstance(array, jax.Array) and (array.is_deleted() or not array.is_fully_addressable):
        return False
    is_real = getattr(array.dtype, "kind", "") in ("b", "i", "u", "f")
    return is_real and 0 < array.size <= _MOST_READ and not isinstance(array, np.memmap)
