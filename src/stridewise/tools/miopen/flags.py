"""A command's flags. Each takes one value, short and long names mix, and the last repeat wins."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")

# Those that change how the driver runs a problem, and not the problem.
_COMMON = (
    "-i --iter, -V --verify, -t --time, -w --wall, --gpubuffer_check, --use_hip_graph, "
    "--init_output_nan, --dump_output, --gpualloc"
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

    def read(self, words: Sequence[str]) -> Flags:
        values = dict(self.defaults)
        for i in range(0, len(words), 2):
            if (key := self.keys.get(words[i])) is None:
                kind = "unknown flag" if _is_flag(words[i]) else "expected a flag, and found"
                raise BadLine(f"{kind} {words[i][:40]!r}")
            if i + 1 == len(words) or words[i + 1] in self.keys:
                raise BadLine(f"{words[i]} has no value")
            values[key] = words[i + 1]
        return Flags(values)


def _is_flag(word: str) -> bool:
    return len(word) > 1 and word[0] == "-" and not word[1].isdigit()


def _whole(key: str, text: str, least: int) -> int:
    if not (text.isascii() and text.removeprefix("-").isdigit() and len(text) < 19):
        raise BadLine(f"--{key} must be a whole number, not {text[:40]!r}")
    if int(text) < least:
        raise BadLine(f"--{key} must be at least {least}, not {text}")
    return int(text)


class Flags(dict[str, str]):
    """By each flag's long name."""

    def number(self, key: str, least: int = 1) -> int:
        return _whole(key, self[key], least)

    def numbers(self, *keys: str, least: int = 1) -> tuple[int, ...]:
        return tuple([_whole(key, self[key], least) for key in keys])

    def listed(self, key: str, separator: str, least: int = 1) -> tuple[int, ...]:
        return tuple([_whole(key, text, least) for text in self[key].split(separator)])

    def one_of(self, key: str, meanings: Mapping[str, T]) -> T:
        if self[key] not in meanings:
            choices = ", ".join(filter(None, meanings))
            raise BadLine(f"--{key} {self[key][:40]} is not supported: the choices are {choices}")
        return meanings[self[key]]
