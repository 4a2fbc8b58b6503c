"""A short regular expression that picks some kernels out of the others.

Whole names won't do. With C++ names spelled out in its filter, ncu 2025.3 stops matching the kernels that have plain
names, such as cuBLAS's and cuDNN's. So a C++ name is known by a few of its words.
"""

from __future__ import annotations

import re
from collections.abc import Collection

_MAX_WORDS = 4  # In a phrase.

_Phrase = tuple[str, ...]


def name_filter(chosen: Collection[str], others: Collection[str]) -> str:
    """For Python's dialect and ncu's alike."""
    phrases = [_phrases(name) for name in others]
    return "|".join(dict.fromkeys(_pattern(name, phrases) for name in chosen))


def _pattern(name: str, others: list[set[_Phrase]]) -> str:
    words, own = _words(name), _phrases(name)
    whole = r"^\W*" + r"\W+".join(words) + r"\W*$"
    if len(words) <= 1:
        return f"^{name}$" if words == [name] else whole
    function = re.search(r"(\w+)[<(]", name, re.ASCII)
    needed: list[_Phrase] = [(function[1] if function else words[-1],)]
    while others := [other for other in others if needed[-1] in other]:
        best = min(own, key=lambda phrase: (sum(phrase in other for other in others), len("".join(phrase)), phrase))
        if all(best in other for other in others):
            return whole
        needed.append(best)
    return "^" + "".join(r"(?=.*\b" + r"\W+".join(phrase) + r"\b)" for phrase in needed)


def _words(name: str) -> list[str]:
    return re.findall(r"\w+", name, re.ASCII)


def _phrases(name: str) -> set[_Phrase]:
    words = _words(name)
    return {tuple(words[at : at + size]) for size in range(1, _MAX_WORDS + 1) for at in range(len(words))}
