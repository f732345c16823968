"""Finds the commands in a log, however it was saved, and counts them. The log is streamed."""

from __future__ import annotations

import codecs
import functools
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import BinaryIO

from stridewise.tools.miopen.commands import Command, parse
from stridewise.tools.miopen.flags import BadLine

_LONGEST = 1 << 16  # of a line: a progress bar may redraw itself for megabytes before one
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_PROGRAM = re.compile(r"""MIOpenDriver(?:\.exe)?["']?\s+(?=[\\`^]\s*$|\w+(?:\s+[-\\`^"']|\s*$))""")
_BARE = re.compile(
    r"\s*(?=(?:conv|bnorm|gemm|reduce|softmax|(?:add|t5)?layernorm|groupnorm|pool|activ|lrn|rnn"
    r"""|dropout)(?:(?:b?fp|int)\w*)?\s+(?:["']?-[^\s\d>]|[\\`^]\s*$))"""
)
_CONTINUED = re.compile(r"\s[\\`^]\s*$")  # in a POSIX shell, PowerShell and cmd
_SHELL = re.compile(r"\s(?:[12*]?>|[|;&]|#(?:\s|$))")  # a redirection, a pipe or a comment


def _text(stream: BinaryIO) -> io.TextIOWrapper:
    buffered = io.BufferedReader(stream)  # type: ignore[type-var]
    start, encoding = buffered.peek(2)[:2], "utf-8-sig"
    if start in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        encoding = "utf-16"
    elif len(start) == 2 and start.count(0) == 1:
        encoding = "utf-16-be" if start[0] == 0 else "utf-16-le"
    return io.TextIOWrapper(buffered, encoding, errors="replace", newline="\n")


def _lines(text: io.TextIOWrapper) -> Iterator[str]:
    """Of a very long line, only the end."""
    while line := text.readline(_LONGEST):
        while line[-1] != "\n" and (more := text.readline(_LONGEST)):
            line = line[-_LONGEST:] + more
        yield _COLOUR.sub("", line) if "\x1b" in line else line


def _commands(stream: BinaryIO) -> Iterator[tuple[int, str, bool]]:
    """For each: its line's number, what follows the program's name, and whether it was logged."""
    lines = enumerate(_lines(_text(stream)), 1)
    for number, line in lines:
        match = _PROGRAM.search(line) if "MIOpenDriver" in line else _BARE.match(line)
        if (
            not match or line.lstrip().startswith("#") or "LogCmdFind" in line
        ):  # a search is no call
            continue
        arguments = " " + line[match.end() :]
        while arguments.rstrip()[-1:] in "\\`^" and (mark := _CONTINUED.search(arguments)):
            arguments = f"{arguments[: mark.start()][:_LONGEST]} {next(lines, (0, ''))[1]}"
        yield number, arguments, "LogCmd" in line


@functools.lru_cache(4096)
def _parsed(arguments: str, logged: bool) -> Command | str:
    words = [word.strip("\"'").replace("\\", "") for word in _SHELL.split(arguments)[0].split()]
    try:
        return parse(words, logged) if words else "the command ends before its operation"
    except BadLine as error:
        return str(error)


def read_log(stream: BinaryIO, complain: Callable[[int, str], None]) -> Counter[Command]:
    """How often each distinct problem is called. `complain` gets a bad line's number and cause."""
    calls: Counter[Command] = Counter()
    for number, arguments, logged in _commands(stream):
        found = _parsed(arguments, logged)
        if isinstance(found, str):
            complain(number, found)
        else:
            calls[found] += 1
    return calls
