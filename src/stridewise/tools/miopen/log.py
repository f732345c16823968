"""Finds the commands in a log, however it was saved, and counts them. The log is streamed."""

from __future__ import annotations

import codecs
import functools
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

from stridewise.tools.miopen.commands import Command, parse
from stridewise.tools.miopen.flags import BadLine

_LONGEST = 1 << 16  # of a line: a progress bar may redraw itself for megabytes before one
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_OP = (  # with those that we do not support, so that their lines are named
    r"(?:conv|bnorm|gemm|reduce(?:calculation|extreme)?|softmax|(?:add|t5)?layernorm|groupnorm"
    r"|pool|activ|lrn|rnn|dropout|rope|glu)"
)
_TYPE = r"(?:b?fp?|int)\d\w*|b?fp"
_GOES_ON = r"(?:\s+[`^]|\s*\\)\s*$"  # in PowerShell, cmd and a POSIX shell
_PROGRAM = re.compile(
    r"""MIOpenDriver(?:\.exe)?["']?"""
    rf"""(?={_GOES_ON}|\s+{_OP}(?:{_TYPE})?\b|\s+\w+(?:\s+[-\\`^"']|\s*$))"""
)
_BARE = re.compile(
    rf"\s*(?:[$>%]\s+)?(?={_OP}(?:{_TYPE})?(?:{_GOES_ON}"
    r"""|\s+(?:\w+\s+){0,2}["']?[-\u2010-\u2014][^\s\d>]))"""
)
_CONTINUED = re.compile(_GOES_ON)
_COMMENT = re.compile(r"^\s*#(?!\d+ \d)|\s#(?:\s|$)")  # Docker starts a line with "#12 3.45"
_SEPARATOR = re.compile(r"[\r;&|]")  # of commands, or from a progress bar
_REDIRECTION = re.compile(r"\s[12*&]?>")
_FLAG = r"(?:-[A-Za-z!@$^#%_]|--[a-z]\w+)"
_ENDS_IN_FLAG = re.compile(rf"\s{_FLAG}\s*$")
_FLAGS = rf"(?:\s+{_FLAG}\s+\S+)*(?:\s+{_FLAG})?\s*"
_WRAPPED = re.compile(rf"(?=\s+-){_FLAGS}")
_WRAPPED_AT_VALUE = re.compile(rf"\s+[-\w,.]+{_FLAGS}")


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
        line = line.replace("\ufeff", "")  # where logs were joined
        yield _COLOUR.sub("", line) if "\x1b" in line else line


def _joined(arguments: str, line: str) -> str | None:
    """The two together, if the line carries on a command: by a shell's mark, or because a console
    wrapped it, as PowerShell does to all that it saves of standard error."""
    end = arguments[-80:].rstrip()
    if end[-1:] in "\\`^" and (mark := _CONTINUED.search(end)):
        return f"{arguments.rstrip().removesuffix(mark[0])[:_LONGEST]} {line}"
    starts_anew = "MIOpenDriver" in line or (_BARE.match(line) and not end.endswith(" -m"))
    if starts_anew or len(arguments) > _LONGEST:
        return None
    wrapped = _WRAPPED_AT_VALUE if _ENDS_IN_FLAG.search(end) else _WRAPPED
    return f"{arguments.rstrip()} {line}" if wrapped.fullmatch(" " + line) else None


class _Found(NamedTuple):
    number: int  # of its first line
    prefix: str
    arguments: str  # what follows the program's name


def _started(number: int, line: str) -> Iterator[_Found]:
    if "MIOpenDriver" not in line and not _BARE.match(line):
        return
    for part in _SEPARATOR.split(line):
        match = _PROGRAM.search(part) if "MIOpenDriver" in part else _BARE.match(part)
        if not match:
            continue
        prefix = part[: match.start()]
        if "LogCmd" not in prefix and _COMMENT.search(line, 0, line.find(part) + match.start()):
            return
        if not _COMMENT.match(prefix):
            yield _Found(number, prefix, " " + part[match.end() :])


def _commands(stream: BinaryIO) -> Iterator[_Found]:
    held: list[_Found] = []
    for number, line in enumerate(_lines(_text(stream)), 1):
        if held and (whole := _joined(held[-1].arguments, line)):
            held[-1] = held[-1]._replace(arguments=whole)
        else:
            yield from held
            held = list(_started(number, line))
    yield from held


@functools.lru_cache(1 << 16)
def _parsed(arguments: str, logged: bool) -> Command | str:
    for end in (_SEPARATOR, _REDIRECTION, _COMMENT):
        arguments = end.split(arguments, 1)[0]
    words = [word.strip("\"'").replace("\\", "") for word in arguments.split()]
    try:
        return parse(words, logged) if words else "the command ends before its operation"
    except BadLine as error:
        return str(error)


def read_log(stream: BinaryIO, complain: Callable[[int, str], None]) -> Counter[Command]:
    """How often each distinct problem is called. `complain` gets a bad line's number and cause."""
    calls: Counter[Command] = Counter()
    for number, prefix, arguments in _commands(stream):
        if "LogCmdFind" in prefix:  # a search is no call
            continue
        found = _parsed(arguments, "LogCmd" in prefix)
        if isinstance(found, str):
            complain(number, found)
        else:
            calls[found] += 1
    return calls
