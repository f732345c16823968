"""`stridewise db`: the user's tuning records."""

from __future__ import annotations

import contextlib
import json
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from stridewise.cli.common import fail
from stridewise.runtime import storage
from stridewise.runtime.store import Record, Store, parse

app = typer.Typer(no_args_is_help=True, help="List, export, import or clear tuning records.")

_PIPE = Path("-")


@contextlib.contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeDecodeError) as error:
        fail(str(error))


def _records(store: Store) -> list[Record]:
    with warnings.catch_warnings(record=True) as caught:
        found = sorted(store.records(), key=lambda record: (record.key.arch, record.summary))
    for warning in caught:
        typer.echo(warning.message, err=True)
    return found


@app.command("list")
def list_records() -> None:
    """Show each record. One made with other kernels or another compiler is marked stale."""
    from stridewise.ops.families import family_named, selection
    from stridewise.runtime import identity

    families = map(family_named, selection.vendors)
    sources = {f.NAME: identity.source_digest(f.KERNEL_PACKAGES) for f in families}
    store = Store()
    records = _records(store)
    for record in records:
        current = (sources.get(record.key.family), identity.compiler())
        stale = "" if (record.key.source, record.key.compiler) == current else " (stale)"
        theirs = record.vendor_microseconds
        versus = "" if theirs is None else f", vendor {theirs:.1f} us"
        ours = f"{record.solver} {record.microseconds:.1f} us"
        typer.echo(f"{record.key.arch}  {record.summary}: {ours}{versus}{stale}")
    typer.echo(f"{len(records)} records in {store.folder}")


@app.command()
def export(
    file: Annotated[Path, typer.Argument(help="Where to write, or - for standard output.")] = _PIPE,
) -> None:
    """Write the records, one JSON object a line."""
    lines = [json.dumps(record.to_json()) + "\n" for record in _records(Store())]
    if file == _PIPE:
        sys.stdout.writelines(lines)
        return
    with _disk_errors():
        file.write_text("".join(lines), encoding="utf-8")
    typer.echo(f"Exported {len(lines)} records to {file}")


@app.command("import")
def import_records(
    file: Annotated[Path, typer.Argument(help="An export, or - for standard input.")],
) -> None:
    """Add the records of an export. Each replaces one with the same key."""
    store, imported, skipped = Store(), 0, 0
    with _disk_errors():
        text = sys.stdin.read() if file == _PIPE else file.read_text(encoding="utf-8-sig")
        for number, line in enumerate(text.splitlines(), 1):
            if not line.strip():
                continue
            try:
                record = parse(json.loads(line))
            except (ValueError, RecursionError) as error:
                why = "it is not JSON" if isinstance(error, json.JSONDecodeError) else error
                typer.echo(f"stridewise: skipping line {number}: {why}", err=True)
                skipped += 1
            else:
                storage.write(store.path_of(record.key), record.to_json())
                imported += 1
    typer.echo(f"Imported {imported} records" + (f", skipped {skipped}" if skipped else ""))
    if skipped:
        raise typer.Exit(1)


@app.command()
def clear() -> None:
    """Delete the tuning records, and the verdicts of the spot checks."""
    with _disk_errors():
        records, verdicts = storage.clear(Store().folder), storage.clear(storage.verdict_folder())
    typer.echo(f"Deleted {records} records and {verdicts} verdicts")
