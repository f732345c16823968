"""A command's flags. Each takes one value, short and long names mix, and the last repeat wins."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")

# Those that change how the driver runs a problem, and not the problem.
_COMMON = (
    "-i --iter, -V --verify, -t --time, -w --wall, --gpubuffer_check, --use_hip_graph, "
    "--init_output_nan, --dump_output, --gpualloc, -& --tuning_policy"
)


class BadLine(ValueError):
    """The message says what is wrong with a command, or unsupported in it."""


class Grammar:
    def __init__(self, *entries: str) -> None:
        """Entries read "-n --batchsize 100": the names, and a default unless it is ignored."""
        self.keys: dict[str, str] = {}
        self.defaults: dict[str, str] = {}
        for entry in ", ".join((_COMMON, *entries)).split(", "):
            names = [word for word in entry.split() if _is_flag(word)]
            key = names[-1].lstrip("-")
            self.keys |= dict.fromkeys(names, key)
            self.defaults[key] = " ".join(entry.split()[len(names) :])

    def read(self, words: Sequence[str], note: Callable[[str], None]) -> Flags:
        """MIOpen gains flags with each release, so an unknown one is noted and passed over."""
        flags = Flags(self.defaults, note)
        rest = [part for word in words for part in _assignment(word)][::-1]
        while rest:
            word = rest.pop()
            if key := self.keys.get(word):
                if not rest or rest[-1] in self.keys:
                    raise BadLine(f"{word} has no value")
                flags[key] = rest.pop()
            elif not _is_flag(word):
                raise BadLine(f"expected a flag, and found {word[:40]!r}")
            elif word[:2] in self.keys and word[2].isdigit():
                raise BadLine(f"{word[:40]!r} needs a space between the flag and its value")
            else:
                note(f"the unknown flag {word[:40]!r} is ignored, here and in later lines")
                if rest and not _is_flag(rest[-1]):
                    rest.pop()
        return flags


def _assignment(word: str) -> list[str]:
    return word.split("=", 1) if _is_flag(word) else [word]


def _is_flag(word: str) -> bool:
    return bool(re.match(r"-[^\d.]", word))


def _whole(key: str, text: str, least: int) -> int:
    if not (text.isascii() and text.removeprefix("-").isdigit() and len(text) < 19):
        raise BadLine(f"--{key} must be a whole number, not {text[:40]!r}")
    if int(text) < least:
        raise BadLine(f"--{key} must be at least {least}, not {text}")
    return int(text)


class Flags(dict[str, str]):
    """By each flag's long name."""

    def __init__(self, defaults: Mapping[str, str], note: Callable[[str], None]) -> None:
        super().__init__(defaults)
        self.note = note  # for a part of the command that is left out

    def number(self, key: str, least: int = 1) -> int:
        return _whole(key, self[key], least)

    def numbers(self, *keys: str, least: int = 1) -> tuple[int, ...]:
        return tuple([_whole(key, self[key], least) for key in keys])

    def real(self, key: str) -> float:
        with contextlib.suppress(ValueError):
            if math.isfinite(value := float(self[key])):
                return value
        raise BadLine(f"--{key} must be a finite number, not {self[key][:40]!r}")

    def listed(self, key: str, separator: str, least: int = 1) -> tuple[int, ...]:
        return tuple([_whole(key, text, least) for text in self[key].split(separator)])

    def one_of(self, key: str, meanings: Mapping[str, T]) -> T:
        if self[key] not in meanings:
            choices = ", ".join(filter(None, meanings))
            raise BadLine(f"--{key} {self[key][:40]} is not supported: the choices are {choices}")
        return meanings[self[key]]
