"""The numbers in ncu's CSV, which follow the machine's locale and scale their units."""

from __future__ import annotations

import math
import re

from stepsight.errors import StepsightError

_SPACING = re.compile(r"(?<=\d)[\s'\u2019\ufffd](?=\d{3})")  # French and Swiss thousands.
_NUMBER = re.compile(r"([-+]?\d[\d.,]{0,60})([eE][-+]?\d{1,3})?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?:([.,])\d{2,3})*([.,])\d{3}")
_ABSENT = re.compile(r"(?i)|-|(\(!\) *)?#?(n/a|nan|-nan|inf|no data|null)")
_INSTANCES = re.compile(r"\s+[{(].*")  # After a metric that has several: their number, or their values.

_SECONDS = {"n": 1e-9, "u": 1e-6, "\u00b5": 1e-6, "m": 1e-3, "": 1.0}
_BYTES = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "p": 1e15}
_WHOLE_UNITS = ("ns", "nsecond", "byte", "sector", "sectors", "warp", "block")


class Numbers:
    """Reads the numbers of one file. `see` them all first: together they settle what `1,234` and `1.234` mean."""

    def __init__(self) -> None:
        self._marks: set[str] = set()

    def see(self, text: str) -> None:
        if ("." in text or "," in text) and (found := _NUMBER.fullmatch(_bare(text))):
            mark = _decimal_mark(found[1], has_exponent=bool(found[2]))
            if mark is not None:
                self._marks.add(mark)

    def read(self, text: str, unit: str, is_time: bool = False) -> float | None:
        """The value in nanoseconds, bytes or bytes a second, where it is one of those. None where ncu had none."""
        if _ABSENT.fullmatch(text):
            return None
        scale = _time_scale(unit) * 1e9 if is_time else _scale(unit)
        if found := _NUMBER.fullmatch(_bare(text)):
            digits, exponent = found[1], found[2] or ""
            mark = _decimal_mark(digits, bool(exponent)) or self._usual_mark(digits, unit)
            whole, _, fraction = digits.partition(mark)
            if (whole.lstrip("+-").isdigit() or _GROUPED.fullmatch(whole)) and not fraction.strip("0123456789"):
                value = float(f"{re.sub('[.,]', '', whole)}.{fraction}{exponent}") * scale
                if math.isfinite(value):
                    return value
        raise StepsightError(f"{text[:40]!r} is not a number.")

    def _usual_mark(self, digits: str, unit: str) -> str:
        if digits.lstrip("+-").isdigit():
            return "."
        if len(self._marks) == 1:
            return next(iter(self._marks))
        if unit.lower() in _WHOLE_UNITS:
            return "." if "," in digits else ","
        raise StepsightError(f"{digits!r} can be read with a decimal point or with a decimal comma.")


def _bare(text: str) -> str:
    return _SPACING.sub("", _INSTANCES.sub("", text)).removesuffix("%").strip()


def _decimal_mark(digits: str, has_exponent: bool) -> str | None:
    """The mark, where this number alone settles it."""
    marks = re.findall("[.,]", digits)
    if not marks:
        return None
    if len(marks) > 1 and len(set(marks)) == 1:
        return "." if marks[0] == "," else ","
    return None if len(marks) == 1 and not has_exponent and _GROUPED.fullmatch(digits) else str(marks[-1])


def _time_scale(unit: str) -> float:
    if found := re.fullmatch(r"([nu\u00b5m]?)s(econd)?", unit.lower()):
        return _SECONDS[found[1]]
    raise StepsightError(f"a time has the unit {unit!r}." if unit else "a time has no unit.")


def _scale(unit: str) -> float:
    found = re.fullmatch(r"([kmgtp]?)byte(?:/(\w+))?", unit.lower())
    if not found:
        return 1.0
    return _BYTES[found[1]] / (_time_scale(found[2]) if found[2] else 1)
