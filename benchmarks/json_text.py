"""Writes a profile or a table of tiles, with one line for each tile or set of rates."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any


def _text(value: Any, indent: str = "") -> str:
    inner = indent + "  "
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + json.dumps(row) for row in value) + f"\n{indent}]"
    if indent and not (isinstance(value, dict) and any(map(_is_nested, value.values()))):
        return json.dumps(value)
    lines = [f'{inner}"{key}": {_text(item, inner)}' for key, item in value.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def _is_nested(value: object) -> bool:
    return isinstance(value, list | dict)


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(_text(content) + "\n")
