"""Reads problems from a CSV file, as spreadsheets and people save them."""

from __future__ import annotations

import codecs
import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import read_whole
from tilegauge.ops.fields import FIELDS, MAX_PROBLEMS, OPS, cross, fields_of, missing_fields, parse_field
from tilegauge.ops.generated import Generated

_COLUMNS = {"op", *FIELDS}
_TITLE_LINES = 50  # how far down the header may be


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    if b"\0" in data[:2]:
        return data.decode("utf-16-be" if data[0] == 0 else "utf-16-le", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def _column(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def _find_header(path: Path, lines: Sequence[str]) -> tuple[int, str, list[str]]:
    """The line and delimiter that give the most known columns."""
    options = [
        (
            number,
            delimiter,
            [_column(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])],
        )
        for number, line in enumerate(lines[:_TITLE_LINES])
        if not line.lstrip().startswith("#")
        for delimiter in ",;\t|"
    ]
    best = max(options, key=lambda option: len(_COLUMNS.intersection(option[2])), default=None)
    if best is None or not _COLUMNS.intersection(best[2]):
        raise TilegaugeError(f"{path} has no header that names fields, such as `name,op,m,n,k`")
    if twice := [name for name in best[2] if name in _COLUMNS and best[2].count(name) > 1]:
        raise TilegaugeError(f"{path}, line {best[0] + 1}: the column {twice[0]} appears twice")
    return best


def read_list(path: Path, sweeps: Mapping[str, Sequence[Any]]) -> list[Generated]:
    """`sweeps` are fields given beside the file. They override its columns, and multiply its rows."""
    lines = io.StringIO(_decode(read_whole(path)), newline=None).readlines()
    problems: list[Generated] = []
    line = 0
    try:
        start, delimiter, header = _find_header(path, lines)
        reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
        for cells in reader:
            line = start + 1 + reader.line_num
            if lines[line - 1].lstrip().startswith("#") or [_column(cell) for cell in cells] == header:
                continue
            if any(cell.strip() for cell in cells[len(header) :]):
                raise ValueError(f"{len(cells)} cells under a header of {len(header)}")
            row = {name: cell for name, cell in zip(header, cells, strict=False) if name in _COLUMNS and cell.strip()}
            is_total = "op" not in row and row.get("name", "").strip().lower() in ("total", "totals", "sum")
            if row and not is_total:
                problems += _problems(row, sweeps)
            if len(problems) > MAX_PROBLEMS:
                raise ValueError(f"more than {MAX_PROBLEMS:,} problems; split the file")
    except (ValueError, csv.Error, TilegaugeError) as error:
        if not line and isinstance(error, TilegaugeError):
            raise
        raise TilegaugeError(f"{path}, line {max(line, 1)}: {error}") from error
    if not problems:
        raise TilegaugeError(f"{path} lists no problems")
    return problems


def _problems(row: dict[str, str], sweeps: Mapping[str, Sequence[Any]]) -> list[Generated]:
    op = row.pop("op", "").strip().lower() or min(OPS, key=lambda op: len(set(row) - set(fields_of(op))))
    if op not in OPS:
        raise ValueError(f"op must be {' or '.join(OPS)}, not {op!r}")
    given = {}
    for name, cell in row.items():
        if name in fields_of(op):
            try:
                given[name] = parse_field(name, cell)
            except ValueError as error:
                raise ValueError(f"column {name}: {error}") from None
    if missing := missing_fields(op, {**given, **sweeps}):
        raise ValueError(f"{op} needs {', '.join(missing)}")
    return cross(op, given, sweeps)
