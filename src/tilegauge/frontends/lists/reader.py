"""Reads a list of problems of any kind. No row is passed over, and no column ignored, without a note."""

import io
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any
from unicodedata import normalize

from tilegauge.core.errors import TilegaugeError, TilegaugeWarning, at_line, one_of, suggestion
from tilegauge.core.files import read_text
from tilegauge.core.units import few
from tilegauge.frontends.lists import benchdnn, miopen
from tilegauge.frontends.lists.columns import TYPE_NAME, meant_field
from tilegauge.frontends.lists.sheet import Sheet
from tilegauge.frontends.lists.unsupported import Unsupported
from tilegauge.frontends.ops.fields import MAX_PROBLEMS, OPS, cross, fields_of, missing_fields, parse_field
from tilegauge.frontends.ops.generated import Generated
from tilegauge.frontends.ops.product import RESULT_DTYPES

_LINES_SNIFFED = 1000
LARGEST_LIST_BYTES = 64 << 20
_LONGEST_LINE = 1 << 16

Row = tuple[int, dict[str, str] | Unsupported]  # a line's number, and the text of its fields


def read_list(path: Path, sweeps: Mapping[str, Sequence[Any]]) -> list[Generated]:
    """Returns the file's problems. `sweeps` are fields given beside it, which override columns and multiply rows."""
    lines = io.StringIO(read_text(path, LARGEST_LIST_BYTES), newline=None).readlines()
    every_row, repeats = _rows(path, lines)
    rows = list(islice(every_row, MAX_PROBLEMS + 1))
    per_row = max(math.prod(len(sweeps.get(name, [0])) for name in fields_of(op)) for op in OPS)
    if len(rows) * per_row > MAX_PROBLEMS:
        raise TilegaugeError(f"{path} comes to more than {MAX_PROBLEMS:,} problems; split it")
    problems: list[Generated] = []
    skipped, ignored = defaultdict[str, list[int]](list), defaultdict[str, list[int]](list)
    for line, row in rows:
        with at_line(path, line):
            found = _problems(row, sweeps) if isinstance(row, dict) else row
        if isinstance(found, Unsupported):
            skipped[found.reason].append(line)
        elif found and isinstance(row, dict):
            problems += found
            for column in row.keys() - {"op", *fields_of(found[0].op)}:
                ignored[column].append(line)
    notes = [f"{path}, {_lines(numbers)}: {reason}" for reason, numbers in skipped.items()]
    if not problems:
        raise TilegaugeError(f"{notes[0]}; so it lists no problems" if notes else f"{path} lists no problems")
    for note in notes:
        warnings.warn(f"skipped {note}", TilegaugeWarning, 2)
    if ignored and not repeats:
        columns = ", ".join(f"{column} ({_lines(numbers)})" for column, numbers in sorted(ignored.items()))
        warnings.warn(f"{path}: ignored the columns that are no field of a row's op: {columns}", TilegaugeWarning, 2)
    return list(dict.fromkeys(problems)) if repeats else problems


def _lines(numbers: Sequence[int]) -> str:
    distinct = list(map(str, dict.fromkeys(numbers)))
    return f"line{'s' * (len(distinct) > 1)} {few(distinct)}"


def _rows(path: Path, lines: Sequence[str]) -> tuple[Iterator[Row], bool]:
    """Returns the rows, and whether this kind of file names one problem many times."""
    start = [line for line in lines[:_LINES_SNIFFED] if len(line) < _LONGEST_LINE]
    if any(benchdnn.is_problem(word) for line in start if "," not in line for word in benchdnn.words(line)[-1:]):
        return _by_line(path, lines, benchdnn.Reader()), False
    if any(miopen.is_command(line) and ("MIOpen" in line or "," not in line) for line in lines if "conv" in line):
        return _by_line(path, lines, miopen.read_line), True
    sheet = Sheet(path, lines)
    return sheet.rows(), sheet.holds_results


def _by_line(path: Path, lines: Sequence[str], read: Callable[[str], Iterable[Any]]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        with at_line(path, number):
            for row in read(line):
                yield number, row if isinstance(row, Unsupported) else {key: str(value) for key, value in row.items()}


def _problems(row: Mapping[str, str], sweeps: Mapping[str, Sequence[Any]]) -> list[Generated] | Unsupported:
    op = normalize("NFKC", row.get("op", "")).strip().lower() or min(
        OPS, key=lambda op: len(set(row) - set(fields_of(op)))
    )
    if op not in OPS:
        reason, meant = f"op must be one of {', '.join(OPS)}, not {op!r}", suggestion(op, OPS)
        if meant:
            raise ValueError(reason + meant)
        return Unsupported(reason)
    given, fields = {}, fields_of(op)
    for name, cell in row.items():
        if name in fields:
            try:
                given[name] = parse_field(name, cell)
            except ValueError as error:
                raise ValueError(f"column {name}: {error}") from None
        elif (field := meant_field(name, cell, op)) and field not in row and field not in sweeps:
            raise ValueError(f"column {name} is no field of {op}; did you mean {field}? Rename it, or leave it out")
    dtype = "f32" if "dtype" in sweeps else given.get("dtype", "f32")
    if dtype not in RESULT_DTYPES and TYPE_NAME.fullmatch(dtype):
        return Unsupported(f"dtype must be {one_of(dtype, RESULT_DTYPES)}")
    if missing := missing_fields(op, {**given, **sweeps}):
        others = [name for name in row if name not in ("op", *fields)]
        raise ValueError(f"{op} needs {', '.join(missing)}" + (f", and has no {few(others, 8)}" if others else ""))
    return cross(op, given, sweeps)
