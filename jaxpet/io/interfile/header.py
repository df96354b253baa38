"""The `key := value` lines of a header.

Numbers pass through `Decimal`, so that a length written in cm reads back as exactly the same mm.
"""

import re
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

Choice = TypeVar("Choice")
Keys = dict[str, Any]

CM = Decimal(10)
# Real headers have a few kilobytes, and axes of a few thousand entries.
_MOST_CHARACTERS = 2**20
MOST_ENTRIES = 100_000

_NUMBER = re.compile(r"[+-]?(\d{1,40}(\.\d{0,60})?|\.\d{1,60})(e[+-]?0?\d{1,2})?", re.IGNORECASE)
_COMMENT = re.compile(r"(^|\s);.*")


def plain(text: str) -> str:
    """A key or keyword without the case, spacing and marks that carry no meaning."""
    return re.sub(r"[\s_!%]", "", text).lower()


class Header:
    """A parsed PET header. A getter raises, naming the line, if its key is unreadable or has no default."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read(_MOST_CHARACTERS + 1)
        self._entries, strays = _parse(text)
        if plain("interfile") not in self._entries:
            raise ValueError(
                "This is not an Interfile header: it has no `!INTERFILE :=` line. Give the header (.hs, .hv, "
                ".hdr) and not its data file, saved as ASCII or UTF-8 text."
            )
        if len(text) > _MOST_CHARACTERS:
            raise ValueError("The header is over 1 MiB long. Keep the data in a file of their own.")
        if strays:
            raise ValueError(f"Line {strays[0]} is not `key := value`. Repair it, or start it with `;`.")
        self.is_siemens = "SMS-MI version number" in self
        if not self.is_siemens and plain("end of interfile") not in self._entries:
            raise ValueError("The header is truncated: its last line should be `!END OF INTERFILE :=`.")
        self.is_listmode = plain(self.text("data format", "")) == "coincidencelist" or (
            "total listmode word counts" in self
        )
        has_projections = "number of projections" in self and not self.is_listmode
        if plain(self.text("imaging modality", "")) in ("nucmed", "nm") or has_projections:
            raise ValueError("SPECT data are not supported, only PET.")

    def __contains__(self, key: str) -> bool:
        return any(value for value, _ in self._entries.get(plain(key), ()))

    @property
    def is_sinogram(self) -> bool:
        labels = {plain(self.text(f"matrix axis label [{axis}]", "")) for axis in (1, 2, 3)}
        return bool(labels & {"view", "projection", "tangentialcoordinate"})

    def spelling(self, *keys: str) -> str:
        """The first of several spellings of a key that is present, or else the first."""
        return next((key for key in keys if key in self), keys[0])

    def text(self, key: str, default: str | None = None) -> str:
        if key not in self:
            if default is None:
                raise ValueError(f"The header gives no `{key}`. Add that line.")
            return default
        (value, line), *repeats = (entry for entry in self._entries[plain(key)] if entry[0])
        for other, other_line in repeats:
            if plain(other) != plain(value):
                raise ValueError(f"Lines {line} and {other_line} disagree on `{key}`. Remove one.")
        return value

    def fault(self, key: str, expected: str) -> ValueError:
        """The error for a value that is not what it should be."""
        line = next(line for value, line in self._entries[plain(key)] if value)
        return ValueError(f"Line {line}: `{key}` is {self.text(key)[:80]!r}, but it must be {expected}.")

    def choice(self, key: str, options: Mapping[str, Choice], default: str | None = None) -> Choice:
        word = plain(self.text(key, default))
        for name, option in options.items():
            if plain(name) == word:
                return option
        raise self.fault(key, f"one of: {', '.join(options)}")

    def numbers(self, key: str, default: str | None = None) -> list[Decimal]:
        """One number, or a list of them in braces."""
        text = self.text(key, default)
        items = [item.strip() for item in (text[1:-1].split(",") if text[0] + text[-1] == "{}" else [text])]
        if not all(map(_NUMBER.fullmatch, items)):
            raise self.fault(key, "a number such as 2.5, with no unit, or a list such as {1, 2}")
        return [Decimal(item) for item in items]

    def number(self, key: str, default: str | None = None) -> Decimal:
        return self._single(key, self.numbers(key, default))

    def positive(self, key: str, default: str | None = None) -> Decimal:
        number = self.number(key, default)
        if number <= 0:
            raise self.fault(key, "above 0")
        return number

    def integers(
        self, key: str, default: str | None = None, low: int = 1, high: int = MOST_ENTRIES
    ) -> list[int]:
        numbers = self.numbers(key, default)
        if not all(low <= number <= high and number == int(number) for number in numbers):
            raise self.fault(key, f"whole, from {low:,} to {high:,}")
        return [int(number) for number in numbers]

    def integer(self, key: str, default: str | None = None, low: int = 1, high: int = MOST_ENTRIES) -> int:
        return self._single(key, self.integers(key, default, low, high))

    def _single(self, key: str, values: list[Choice]) -> Choice:
        if len(values) != 1:
            raise self.fault(key, "a single number")
        return values[0]


def _parse(text: str) -> tuple[dict[str, list[tuple[str, int]]], list[int]]:
    """Each key's values with their line numbers, and the numbers of lines that hold no key."""
    entries: dict[str, list[tuple[str, int]]] = {}
    strays, parts = [], []
    for number, line in enumerate(text.split("\n"), 1):
        line = _COMMENT.sub("", line).strip()
        parts.append(line.removesuffix("\\"))
        if line.endswith("\\"):
            continue
        key, separator, value = "".join(parts).partition(":=")
        key, parts = plain(key), []
        # People leave the `:=` off the first and last lines, which have no value.
        if separator or key in ("interfile", "endofinterfile"):
            entries.setdefault(key, []).append((value.strip(), number))
        elif key and entries:
            strays.append(number)
        if key == "endofinterfile":
            break
    return entries, strays


def exact(value: float) -> Decimal:
    """The shortest decimal that reads back as `value`."""
    return Decimal(repr(value))


def in_units(value: float, unit: Decimal) -> Decimal:
    """`value / unit`, with enough digits that multiplying by `unit` gives `value` again."""
    quotient = exact(value) / unit
    short = Decimal(f"{float(quotient):.12g}")
    return short if float(short * unit) == value else quotient


def write_header(path: Path, keys: Keys) -> None:
    lines = {"!INTERFILE": "", **keys, "!END OF INTERFILE": ""}
    text = "".join(f"{key} := {formatted(value)}".rstrip() + "\n" for key, value in lines.items())
    if len(text) > _MOST_CHARACTERS:
        raise ValueError("The scanner has too many crystals to list in a header. Use `np.save` instead.")
    path.write_text(text, encoding="utf-8", errors="surrogateescape", newline="\n")


def formatted(value: Any) -> str:
    """A value as header text. It refuses text that a reader would take for more than text."""
    if isinstance(value, list | tuple):
        return "{" + ",".join(map(formatted, value)) + "}"
    text = str(value)
    # STIR expands ${NAME} from the environment, and a final backslash joins the next line on.
    if not text.isprintable() or text != text.strip() or re.search(r"(^|\s);|\$\{|\\$", text):
        raise ValueError(
            f"The name {text!r} cannot stand in an Interfile header. Leave out line breaks, outer spaces, "
            "` ;`, `${` and a final backslash."
        )
    return text
