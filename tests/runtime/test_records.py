"""The tuning store under damage and concurrency, and `stridewise db`."""

import errno
import json
import os
import subprocess
import sys
import time

import pytest
from helpers import ROOT, cli, handle

from stridewise.cli.db import list_records
from stridewise.core.notices import StridewiseWarning
from stridewise.ops.families import family_named, selection
from stridewise.runtime import identity
from stridewise.runtime.tuning.records import Key, Record, Store, parse

# Format 1, as released. Every later version must read it.
RELEASED = {
    "format": 1,
    "arch": "sm_90/132",
    "family": "conv",
    "problem": {"direction": "forward", "groups": 1},
    "source": "0123456789abcdef",
    "compiler": "triton 3.6.0",
    "summary": "conv forward bf16 last x=1x8x4x4 w=8x8x3x3",
    "solver": "pointer",
    "config": {"route": "", "tile": {"outs": 16}, "parts": 1},
    "microseconds": 5.5,
    "vendor_microseconds": 7.25,
}


def record(number):
    return Record(
        Key("sm_90/132", "conv", {"n": number}, "s", "c"),
        f"problem {number}",
        "pointer",
        {},
        1.0,
        None,
    )


def test_format_1_is_read_whole():
    assert parse(RELEASED).to_json() == RELEASED


def test_each_part_of_the_key_counts(tmp_path):
    Store(tmp_path).put(record(1))
    store, key = Store(tmp_path), record(1).key
    assert store.get(key) == record(1)
    for field in Key._fields:
        assert store.get(key._replace(**{field: "other"})) is None


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "",
        lambda text: "\x80\x04pickle",
        lambda text: "[1, 2]",
        lambda text: "[" * 100_000,
        lambda text: text.replace('"format": 1', '"format": 2'),
        lambda text: text.replace('"microseconds": 1.0', '"microseconds": NaN'),
        lambda text: text.replace('"solver": "pointer"', '"solver": 7'),
        lambda text: text.replace('"n": ', '"n": 10'),
    ],
)
def test_bad_records_cost_one_warning_and_no_other_record(tmp_path, damage):
    store = Store(tmp_path)
    for number in range(4):
        store.put(record(number))
    for path in (store.path_of(record(n).key) for n in (1, 2)):
        path.write_text(damage(path.read_text()), encoding="latin-1")
    store = Store(tmp_path)
    with pytest.warns(StridewiseWarning, match="skipping the tuning record") as warnings:
        found = [store.get(record(number).key) for number in range(4)]
    assert (found, len(warnings)) == ([record(0), None, None, record(3)], 1)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_nothing(tmp_path, monkeypatch, code):
    store = Store(tmp_path)
    store.put(record(0))

    def refuse(descriptor):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", refuse)
    with pytest.warns(StridewiseWarning, match=os.strerror(code)) as warnings:
        [store.put(new) for new in (record(0)._replace(solver="other"), record(1))]
    assert len(warnings) == 1
    assert store.get(record(1).key) == record(1)
    assert list(Store(tmp_path).records()) == [record(0)]
    assert len(list(tmp_path.iterdir())) == 1


WRITER = """
import itertools, os, sys
from pathlib import Path
from stridewise.runtime.tuning.records import Key, Record, Store
folder, rank = Path(sys.argv[1]), int(sys.argv[2])
store, sync = Store(folder), os.fsync
for step in itertools.count():
    if rank % 4 == 0 and step == 10:  # dies with half a record written
        os.fsync = lambda file: (os.ftruncate(file, 20), os._exit(9))
    for number in (rank * 10**6 + step, -1):  # one of its own, and one that all write
        store.put(Record(Key("a", "conv", {"n": number}, "s", "c"), "x" * 9000, "p", {}, 1.0, None))
    print(rank * 10**6 + step, flush=True)
"""


def test_sixteen_writers_some_killed(tmp_path):
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "src")}
    writers = [
        subprocess.Popen(
            [sys.executable, "-c", WRITER, tmp_path, str(rank)],
            stdout=subprocess.PIPE,
            env=environment,
        )
        for rank in range(16)
    ]
    try:
        finished = {int(writer.stdout.readline()) for writer in writers for _ in range(10)}
        for writer in writers[::4]:
            assert writer.wait(60) == 9
        time.sleep(0.2)
    finally:
        for writer in writers:
            writer.kill()
    finished |= {int(line) for writer in writers for line in writer.communicate()[0].split()}
    assert len(list(tmp_path.glob("*.tmp"))) >= 4
    assert {r.key.problem["n"] for r in Store(tmp_path).records()} >= finished | {-1}


def test_a_fresh_record_of_any_family_is_not_listed_as_stale(new_process, capsys):
    for name in selection.vendors:
        key = identity.record_key(family_named(name), (), handle().arch)
        Store().put(record(0)._replace(key=key._replace(problem={})))
    list_records()
    listed = capsys.readouterr().out
    assert (f"{len(selection.vendors)} records" in listed, "stale" in listed) == (True, False)


def test_db_commands(tmp_path):
    def db(*arguments, cache="one"):
        return cli("db", *arguments, STRIDEWISE_CACHE_DIR=str(tmp_path / cache))

    source = tmp_path / "in.jsonl"
    source.write_text(
        f"{json.dumps(RELEASED)}\n\nnonsense\n{json.dumps(RELEASED | {'format': 9})}\n"
    )
    done = db("import", source)
    assert (done.returncode, done.stdout) == (1, "Imported 1 records, skipped 2\n")
    assert "line 3: it is not JSON" in done.stderr
    assert "line 4: it has format 9" in done.stderr
    assert "x=1x8x4x4 w=8x8x3x3: pointer 5.5 us, vendor 7.2 us (stale)" in db("list").stdout
    assert db("export", tmp_path / "out.jsonl").returncode == 0
    assert db("import", tmp_path / "out.jsonl", cache="two").returncode == 0
    assert json.loads(db("export", cache="two").stdout) == RELEASED
    for arguments in (("import", tmp_path / "absent"), ("export", tmp_path / "absent" / "out")):
        done = db(*arguments)
        assert (done.returncode, "No such file" in done.stderr, "Traceback" in done.stderr) == (
            1,
            True,
            False,
        )
    stranger = tmp_path / "one" / "tuning" / "notes.json"
    stranger.write_text("mine")
    assert db("clear").stdout == "Deleted 1 records and 0 verdicts\n"
    assert list(stranger.parent.iterdir()) == [stranger]


def test_the_records_of_a_release_are_imported_listed_and_exported_whole(tmp_path):
    """The file has a record of each family, with the fields of version 0.1.0 and made-up times."""

    def db(*arguments):
        done = cli("db", *arguments, STRIDEWISE_CACHE_DIR=str(tmp_path))
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.splitlines()

    def by_family(lines):
        return {record["family"]: record for record in map(json.loads, lines)}

    path = ROOT / "tests" / "stored" / "records-0.1.0.jsonl"
    stored = by_family(path.read_text().splitlines())
    assert db("import", path) == ["Imported 6 records"]
    listed = "\n".join(db("list"))
    assert listed.count("(stale)") == 6
    assert all(record["summary"] in listed for record in stored.values())
    assert by_family(db("export")) == stored
