"""`stridewise db import` on files as people save them, and the reader of lines under it."""

import io
import json
import tracemalloc

import pytest
from typer.testing import CliRunner

from stridewise.cli import db
from stridewise.cli.text import LONGEST_LINE, lines
from stridewise.runtime.tuning.records import Store
from tests.runtime.test_records import RELEASED

RECORDS = [RELEASED | {"problem": {"n": n}, "summary": f"{n}\u00a0µs"} for n in range(3)]
ROWS = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
CODECS = [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path / "cache"))


def run(*arguments, data=None):
    return CliRunner().invoke(db.app, list(map(str, arguments)), data, catch_exceptions=False)


def exported():
    return list(map(json.loads, run("export").stdout.splitlines()))


class Trickle(io.BytesIO):
    """Puts the end of a chunk after every byte."""

    def read(self, size):
        return super().read(1)


class Endless(io.RawIOBase):
    def __init__(self, pattern):
        self.pattern, self.given = pattern, 0

    def read(self, size):
        self.given += size
        assert self.given < 30e6, "the import did not give up"
        return self.pattern * (size // len(self.pattern))


@pytest.mark.parametrize("stream", [io.BytesIO, Trickle])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize(("mark", "codec"), CODECS)
def test_lines_do_not_depend_on_how_the_bytes_arrive(mark, codec, end, stream):
    texts = ["a", "", "é\U0001f600\u2028b", "last"]
    data = (mark + end.join(texts) + end).encode(codec)
    assert list(lines(stream(data))) == [(n, text, True) for n, text in enumerate(texts, 1)]


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize("end", ["\r\n", "\r"])
@pytest.mark.parametrize(("mark", "codec"), CODECS)
def test_an_export_is_imported_whole_however_it_was_saved(mark, codec, end, piped, tmp_path):
    data = "".join(mark + row + end for row in ROWS).encode(codec)  # three files, joined
    (tmp_path / "saved").write_bytes(data)
    done = run("import", "-", data=data) if piped else run("import", tmp_path / "saved")
    assert (done.exit_code, done.output) == (0, "Imported 3 records\n")
    assert exported() == RECORDS


@pytest.mark.parametrize(
    ("stray", "cause"),
    [
        pytest.param(b"a line of a log\n" * 10_000, "not JSON", id="many lines"),
        pytest.param(b"x" * 1_000_000 + ROWS[0].encode(), "too long", id="long line"),
        pytest.param(b"[" * 60_000, "not JSON", id="deep nesting"),
        pytest.param(ROWS[0].encode("cp1252"), "bytes that are not text", id="code page"),
        pytest.param(RECORDS[0] | {"summary": "\ud800"}, "not valid Unicode", id="surrogate"),
        pytest.param(RECORDS[0] | {"microseconds": 10**400}, "a time in it", id="huge time"),
        pytest.param(RECORDS[0] | {"summary": "x" * LONGEST_LINE}, "too long", id="huge record"),
    ],
)
def test_stray_text_costs_a_few_complaints_and_no_record(stray, cause):
    stray = stray if isinstance(stray, bytes) else json.dumps(stray).encode()
    first, *others = [row.encode() for row in ROWS]
    done = run("import", "-", data=b"\n".join([first, stray, *others]))
    assert (done.exit_code, exported()) == (1, RECORDS)
    assert cause in done.output.partition("skipping line 2: ")[2].splitlines()[0]
    assert len(done.output.splitlines()) <= 6


@pytest.mark.parametrize(
    "pattern",
    [b"log line\n", b"\n", b"\r", b"\0", b" ", b"x" * 8000 + b"\n", bytes(range(256))],
    ids=lambda pattern: repr(pattern[:8]),
)
def test_an_endless_wrong_file_is_refused_in_flat_memory(pattern):
    tracemalloc.start()
    imported, _, last_line = db._import(Endless(pattern), Store())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (imported, last_line > 0, peak < 2e6) == (0, True, True)


def test_a_refusal_names_its_limit_and_keeps_the_records_before_it():
    done = run("import", "-", data="\n".join(ROWS) + "\nlog line" * 60_000)
    assert (done.exit_code, exported()) == (1, RECORDS)
    assert "stopped in line 50004, after 50,000 lines" in done.output
    assert len(done.output.splitlines()) <= 7


def test_a_file_with_no_record_is_told_what_an_export_is():
    done = run("import", "-", data=ROWS[0].encode("utf-16-le"))
    assert (done.exit_code, "UTF-16 with a byte-order mark" in done.output) == (1, True)
