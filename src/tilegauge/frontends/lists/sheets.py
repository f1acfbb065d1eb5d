"""Reads the rows of a CSV file as spreadsheets and people save it, and as we and dispatch_profiler write it."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from tilegauge.core.errors import TilegaugeError
from tilegauge.frontends.ops.fields import FIELDS, MAX_PROBLEMS

_COLUMNS = {"op", *FIELDS}
_TITLE_LINES = 50  # how far down the header may be
LONGEST_LINE = 1 << 16
_OLD_CONVOLUTION = re.compile(
    r"conv2d_\d+x(?P<in_h>\d+)x(?P<in_w>\d+)x(?P<in_c>\d+)_(?P<kernel_h>\d+)x(?P<kernel_w>\d+)x(?P<out_c>\d+)"
    r"_s(?P<stride_h>\d+)_p(?P<pad_h>\d+)"
)
Cells = tuple[int, dict[str, str]]  # a line's number, and the text of its fields


@contextmanager
def at_line(path: Path, line: int) -> Iterator[None]:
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
        if line.lstrip().startswith("#") or len(line) >= LONGEST_LINE:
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


def sheet_rows(path: Path, lines: Sequence[str]) -> tuple[list[Cells], bool]:
    """Returns the rows, and whether they are results, which name a problem once for each configuration."""
    start, delimiter, header = _find_header(path, lines)
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
    of_old_tool, of_results = {"operation", "op_kind"} <= set(header), {"status", "median_ns"} <= set(header)
    rows: list[Cells] = []
    while len(rows) <= MAX_PROBLEMS:
        with at_line(path, start + 2 + reader.line_num):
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
