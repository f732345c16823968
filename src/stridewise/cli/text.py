"""The lines of a file that a user saved, streamed in bounded memory."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

LONGEST_LINE = 1 << 16  # characters

# A CR at the end of a chunk waits for the next chunk, which may start with its LF.
_LINE_END = re.compile(r"(\n|\r(?!\r?(?:\n|\Z)))")


class Line(NamedTuple):
    number: int
    text: str
    ended: bool = True


def lines(stream: BinaryIO) -> Iterator[Line]:
    """A very long line comes in pieces. Only the last is `ended`, and it has at least
    `LONGEST_LINE` characters.

    A lone CR ends a line too. Progress bars write many of them, so in a file that has LF the
    numbers count only LF, as `grep -n` does."""
    import webencodings  # here, so that commands that read no file do not load it

    chunks, _ = webencodings.iter_decode(iter(lambda: stream.read(1 << 14), b""), "utf-8")
    rest, feeds, returns = "", 0, 0
    for chunk in chunks:
        # Files that were joined keep their byte-order marks.
        *pieces, rest = _LINE_END.split(rest + chunk.replace("\ufeff", ""))
        for text, end in zip(pieces[::2], pieces[1::2], strict=True):
            yield Line((feeds or returns) + 1, text.rstrip("\r"))
            feeds, returns = feeds + (end == "\n"), returns + (end == "\r")
        if len(rest) > 2 * LONGEST_LINE:
            cut = len(rest.rstrip("\r")) - LONGEST_LINE
            yield Line((feeds or returns) + 1, rest[:cut], ended=False)
            rest = rest[cut:]
    if rest:
        yield Line((feeds or returns) + 1, rest.rstrip("\r"))
