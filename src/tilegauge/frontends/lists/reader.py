"""Reads a list of problems: a CSV file as spreadsheets, people and profilers write it, or another tool's list."""

import csv
import io
import math
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tilegauge.core.errors import TilegaugeError, TilegaugeWarning, one_of, suggestion
from tilegauge.core.files import decode, read_whole
from tilegauge.frontends.lists import benchdnn, miopen
from tilegauge.frontends.lists.unsupported import Unsupported
from tilegauge.frontends.ops.fields import FIELDS, MAX_PROBLEMS, OPS, cross, fields_of, missing_fields, parse_field
from tilegauge.frontends.ops.generated import Generated
from tilegauge.frontends.ops.product import RESULT_DTYPES

_LINES_SNIFFED = 1000
LARGEST_LIST_BYTES = 64 << 20
_COLUMNS = {"op", *FIELDS}
_TITLE_LINES = 50  # how far down the header may be
_LONGEST_LINE = 1 << 16
_OLD_CONVOLUTION = re.compile(
    r"conv2d_\d+x(?P<in_h>\d+)x(?P<in_w>\d+)x(?P<in_c>\d+)_(?P<kernel_h>\d+)x(?P<kernel_w>\d+)x(?P<out_c>\d+)"
    r"_s(?P<stride_h>\d+)_p(?P<pad_h>\d+)"
)
_TYPE_NAME = re.compile(r"(b?f|fp|tf|float|[sui]|u?int)\d\w*|double|bool")

Cells = tuple[int, dict[str, str] | Unsupported]  # a line's number, and the text of its fields


def read_list(path: Path, sweeps: Mapping[str, Sequence[Any]]) -> list[Generated]:
    """Returns the file's problems. `sweeps` are fields given beside it, which override columns and multiply rows."""
    lines = io.StringIO(decode(read_whole(path, LARGEST_LIST_BYTES), path), newline=None).readlines()
    rows, repeats = _rows(path, lines)
    per_row = max(math.prod(len(sweeps.get(name, [0])) for name in fields_of(op)) for op in OPS)
    if len(rows) * per_row > MAX_PROBLEMS:
        raise TilegaugeError(f"{path} comes to more than {MAX_PROBLEMS:,} problems; split it")
    problems: list[Generated] = []
    skipped = []
    for line, row in rows:
        with _at_line(path, line):
            found = row if isinstance(row, Unsupported) else _problems(row, sweeps)
        if isinstance(found, Unsupported):
            skipped.append(f"{path}, line {line}: {found.reason}")
        else:
            problems += found
    if not problems:
        raise TilegaugeError(skipped[0] if skipped else f"{path} lists no problems")
    for reason in skipped:
        warnings.warn(f"skipped {reason}", TilegaugeWarning, 2)
    return list(dict.fromkeys(problems)) if repeats else problems


def _rows(path: Path, lines: Sequence[str]) -> tuple[list[Cells], bool]:
    """Returns the rows with their line numbers, and whether this kind of file names one problem many times."""
    start = [line for line in lines[:_LINES_SNIFFED] if len(line) < _LONGEST_LINE]
    read: Callable[[str], Iterable[dict[str, Any] | Unsupported]]
    if any(benchdnn.is_problem(word) for line in start if "," not in line for word in benchdnn.words(line)[-1:]):
        read = benchdnn.Reader()
    elif any(miopen.is_command(line) and ("MIOpen" in line or "," not in line) for line in lines if "conv" in line):
        read = miopen.read_line
    else:
        return _sheet_rows(path, lines)
    rows: list[Cells] = []
    for number, line in enumerate(lines, 1):
        if len(rows) > MAX_PROBLEMS:
            break
        with _at_line(path, number):
            for row in read(line):
                rows.append((number, row if isinstance(row, Unsupported) else {k: str(v) for k, v in row.items()}))
    return rows, read is miopen.read_line


def _problems(row: dict[str, str], sweeps: Mapping[str, Sequence[Any]]) -> list[Generated] | Unsupported:
    op = row.pop("op", "").strip().lower() or min(OPS, key=lambda op: len(set(row) - set(fields_of(op))))
    if op not in OPS:
        reason, meant = f"op must be one of {', '.join(OPS)}, not {op!r}", suggestion(op, OPS)
        if meant:
            raise ValueError(reason + meant)
        return Unsupported(reason)
    given = {}
    for name, cell in row.items():
        if name in fields_of(op):
            try:
                given[name] = parse_field(name, cell)
            except ValueError as error:
                raise ValueError(f"column {name}: {error}") from None
    dtype = "f32" if "dtype" in sweeps else given.get("dtype", "f32")
    if dtype not in RESULT_DTYPES and _TYPE_NAME.fullmatch(dtype):
        return Unsupported(f"dtype must be {one_of(dtype, RESULT_DTYPES)}")
    if missing := missing_fields(op, {**given, **sweeps}):
        raise ValueError(f"{op} needs {', '.join(missing)}")
    return cross(op, given, sweeps)


@contextmanager
def _at_line(path: Path, line: int) -> Iterator[None]:
    try:
        yield
    except (ValueError, csv.Error, TilegaugeError) as error:
        raise TilegaugeError(f"{path}, line {line}: {error}") from error


def _column(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def _find_header(path: Path, lines: Sequence[str]) -> tuple[int, str, list[str]]:
    """Returns the line and the delimiter that give the most known columns, and those columns."""
    options = []
    for number, line in enumerate(lines[:_TITLE_LINES]):
        if line.lstrip().startswith("#") or len(line) >= _LONGEST_LINE:
            continue
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            options.append((number, delimiter, [_column(cell) for cell in cells]))
    best = max(options, key=lambda option: len(_COLUMNS.intersection(option[2])), default=None)
    if best is None or not _COLUMNS.intersection(best[2]):
        raise TilegaugeError(f"{path} has no header such as `name,op,m,n,k`, and is no benchdnn or MIOpenDriver list")
    if twice := [name for name in best[2] if name in _COLUMNS and best[2].count(name) > 1]:
        raise TilegaugeError(f"{path}, line {best[0] + 1}: the column {twice[0]} appears twice")
    return best


def _sheet_rows(path: Path, lines: Sequence[str]) -> tuple[list[Cells], bool]:
    """Returns the rows, and whether they are results, which name a problem once for each configuration."""
    start, delimiter, header = _find_header(path, lines)
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
    of_old_tool, of_results = {"operation", "op_kind"} <= set(header), {"status", "median_ns"} <= set(header)
    rows: list[Cells] = []
    while len(rows) <= MAX_PROBLEMS:
        with _at_line(path, start + 2 + reader.line_num):
            if (cells := next(reader, None)) is None:
                break
            line = start + 1 + reader.line_num
            if lines[line - 1].lstrip().startswith(("#", "```")) or [_column(cell) for cell in cells] == header:
                continue
            if any(cell.strip() for cell in cells[len(header) :]):
                raise ValueError(f"{len(cells)} cells under a header of {len(header)}")
            filled = {name: cell for name, cell in zip(header, cells, strict=False) if cell.strip()}
            row = {name: cell for name, cell in filled.items() if name in _COLUMNS}
            if of_old_tool and row:
                row = _from_old_tool(filled, row)
            elif of_results and "name" in row:
                row["name"] = re.sub(r"^'(?=\s*[-=+@])", "", row["name"])  # which kept it from being a formula
            is_total = "op" not in row and row.get("name", "").strip().lower() in ("total", "totals", "sum")
            if row and not is_total:
                rows.append((line, row))
    return rows, of_old_tool or of_results


def _from_old_tool(cells: Mapping[str, str], sizes: Mapping[str, str]) -> dict[str, str]:
    """Reads a row of dispatch_profiler's, whose operands are a type and `t` (row-major) or `n` (column-major)."""
    operands = [cells.get(name, "").strip().lower() for name in ("lhs", "rhs", "result")]
    if bad := [cell for cell in operands if not re.fullmatch(r"\w+[tn]", cell)]:
        raise ValueError(f"an operand is written as f16t or f32n, not {bad[0]!r}")
    lhs, rhs, result = operands
    name = cells.get("operation", "")
    row = {"name": name, "dtype": lhs[:-1], "result_dtype": result[:-1], "batch": cells.get("batch_count", "1")}
    if window := _OLD_CONVOLUTION.match(name.strip().lower()):
        return row | window.groupdict() | {"op": "conv2d"}
    return {**sizes, **row, "op": "matmul", "trans_a": str(lhs[-1] == "n"), "trans_b": str(rhs[-1] == "n")}
