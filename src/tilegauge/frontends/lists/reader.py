"""Reads a list of problems: a CSV file as spreadsheets and people save it, or another tool's list."""

import io
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tilegauge.core.errors import TilegaugeError, suggestion
from tilegauge.core.files import decode, read_whole
from tilegauge.frontends.lists import benchdnn, miopen
from tilegauge.frontends.lists.sheets import LONGEST_LINE, Cells, at_line, sheet_rows
from tilegauge.frontends.ops.fields import MAX_PROBLEMS, OPS, cross, fields_of, missing_fields, parse_field
from tilegauge.frontends.ops.generated import Generated

_LINES_SNIFFED = 1000
LARGEST_LIST_BYTES = 64 << 20


def read_list(path: Path, sweeps: Mapping[str, Sequence[Any]]) -> list[Generated]:
    """Returns the file's problems. `sweeps` are fields given beside it, which override columns and multiply rows."""
    lines = io.StringIO(decode(read_whole(path, LARGEST_LIST_BYTES), path), newline=None).readlines()
    rows, repeats = _rows(path, lines)
    per_row = max(math.prod(len(sweeps.get(name, [0])) for name in fields_of(op)) for op in OPS)
    if len(rows) * per_row > MAX_PROBLEMS:
        raise TilegaugeError(f"{path} comes to more than {MAX_PROBLEMS:,} problems; split it")
    problems: list[Generated] = []
    for line, row in rows:
        with at_line(path, line):
            problems += _problems(row, sweeps)
    if not problems:
        raise TilegaugeError(f"{path} lists no problems")
    return list(dict.fromkeys(problems)) if repeats else problems


def _rows(path: Path, lines: Sequence[str]) -> tuple[list[Cells], bool]:
    """Returns the rows with their line numbers, and whether this kind of file names one problem many times."""
    start = [line for line in lines[:_LINES_SNIFFED] if len(line) < LONGEST_LINE]
    read: Callable[[str], Iterable[dict[str, Any]]]
    if any(benchdnn.is_problem(word) for line in start if "," not in line for word in benchdnn.words(line)[-1:]):
        read = benchdnn.Reader()
    elif any(miopen.is_command(line) and ("MIOpen" in line or "," not in line) for line in lines if "conv" in line):
        read = miopen.read_line
    else:
        return sheet_rows(path, lines)
    rows: list[Cells] = []
    for number, line in enumerate(lines, 1):
        if len(rows) > MAX_PROBLEMS:
            break
        with at_line(path, number):
            rows += [(number, {name: str(value) for name, value in fields.items()}) for fields in read(line)]
    return rows, read is miopen.read_line


def _problems(row: dict[str, str], sweeps: Mapping[str, Sequence[Any]]) -> list[Generated]:
    op = row.pop("op", "").strip().lower() or min(OPS, key=lambda op: len(set(row) - set(fields_of(op))))
    if op not in OPS:
        raise ValueError(f"op must be {' or '.join(OPS)}, not {op!r}{suggestion(op, OPS)}")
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
