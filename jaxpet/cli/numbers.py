"""Options that hold several numbers."""

import math
from typing import cast

from jaxpet.io.patient import Origin


def per_axis(option: str, text: str | None, ndim: int, kind: type, above: float = -math.inf) -> list | None:
    if text is None:
        return None
    numbers = _split(text, kind)
    if len(numbers) not in (1, ndim) or not all(above < number < 1e9 for number in numbers):
        noun = "positive " * (above >= 0) + ("whole number" if kind is int else "number")
        raise ValueError(f"{option} is {text!r}. Give one {noun}, or {ndim} as {'Z,Y,X'[1 - 2 * ndim :]}.")
    return numbers * (ndim // len(numbers))


def interval(option: str, text: str | None) -> tuple[float, float] | None:
    if text is None:
        return None
    numbers = _split(text, float)
    if len(numbers) != 2 or not 0 <= numbers[0] < numbers[1]:
        raise ValueError(f"{option} is {text!r}. Give two numbers from 0 up, the smaller first, as in 10,20.")
    return numbers[0], numbers[1]


def origin(text: str | None, ndim: int) -> Origin | None:
    if text is None or text.lower() in ("scanner", "stir", "middle"):
        return cast("Origin | None", text and text.lower())
    numbers = _split(text, float)
    if len(numbers) != ndim or not all(map(math.isfinite, numbers)):
        raise ValueError(
            f"--origin is {text!r}. Give scanner, stir, middle, or {'Z,Y,X'[1 - 2 * ndim :]} in mm."
        )
    return numbers


def _split(text: str, kind: type) -> list:
    try:
        return [kind(part) for part in text.split(",")]
    except ValueError:
        return []
