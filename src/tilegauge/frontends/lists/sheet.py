"""Reads a list of problems in CSV, as spreadsheets, people and profilers write it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from tilegauge.core.csv_rows import CsvRow, csv_rows, split_line
from tilegauge.core.errors import TilegaugeError, at_line
from tilegauge.frontends.lists.columns import COLUMNS, column_of
from tilegauge.frontends.lists.unsupported import Unsupported
from tilegauge.frontends.ops.fields import FIELDS, parse_field

_KNOWN = set(COLUMNS.values())
_TITLE_LINES = 50  # how far down the header may be
_OLD_CONVOLUTION = re.compile(
    r"conv2d_\d+x(?P<in_h>\d+)x(?P<in_w>\d+)x(?P<in_c>\d+)_(?P<kernel_h>\d+)x(?P<kernel_w>\d+)x(?P<out_c>\d+)"
    r"_s(?P<stride_h>\d+)_p(?P<pad_h>\d+)"
)
_DECORATION = re.compile(r"```\w*|[-:=]{3,}")  # a Markdown fence, or the rule under a header
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)
_OF_NOTES = re.compile(r"note|comment|remark|descr")


def _known(titles: list[str]) -> int:
    return len(_KNOWN.intersection(map(column_of, titles)))


def _has_sizes(cells: Sequence[str]) -> bool:
    return sum(cell.strip().isdecimal() for cell in cells) > 1


class Sheet:
    """The header is the line with the most known columns."""

    def __init__(self, path: Path, lines: Sequence[str]) -> None:
        self._path = path
        splits = [split_line(line, _known) for line in lines[:_TITLE_LINES]]

        def rank(at: int) -> tuple[bool, int]:
            """A header may be written as a comment, but is then most often an earlier one."""
            known = _known(splits[at][1])
            return known > 1 and not re.match(r"\s*#\s*\w", lines[at]), known

        self._lines, self._start = lines, max(range(len(splits)), key=rank, default=0)
        if not splits or not _known(splits[self._start][1]):
            raise TilegaugeError(
                f"{path} has no header such as `name,op,m,n,k`, and is no benchdnn or MIOpenDriver list"
            )
        self._delimiter, titles = splits[self._start]
        self._header = [column_of(title) or title.strip() or f"untitled {at}" for at, title in enumerate(titles, 1)]
        if twice := [name for name in self._header if name in _KNOWN and self._header.count(name) > 1]:
            raise TilegaugeError(f"{path}, line {self._start + 1}: the column {twice[0]} appears twice")
        self._is_of_old_tool = {"operation", "op_kind"} <= set(self._header)
        # Results name a problem once for each configuration, and their other columns are measurements.
        self.holds_results = self._is_of_old_tool or {"status", "median_ns"} <= set(self._header)

    def rows(self) -> Iterator[tuple[int, dict[str, str] | Unsupported]]:
        """Yields each row's line, and its filled cells by their columns."""
        for at, line in enumerate(self._lines[: self._start]):
            if _has_sizes(split_line(line)[1]):
                yield at + 1, Unsupported("it stands above the header")
        above: list[dict[str, str]] = []
        for row in csv_rows(self._path, self._lines, self._delimiter, self._start + 1, is_typed=True):
            filled = [cell.strip() for cell in row.cells if cell.strip()]
            if row.is_comment and not (self.holds_results and _has_sizes(filled)):
                if _has_sizes(filled):
                    yield row.line, Unsupported("it is a comment; put a name that begins with # in quotes")
            elif not all(map(_DECORATION.fullmatch, filled)) and not self._is_header(row.cells):
                with at_line(self._path, row.line):
                    cells = self._cells(row)
                if _KNOWN.isdisjoint(cells):
                    yield row.line, Unsupported("it has nothing in the columns of a problem")
                elif any(map(_TOTAL.fullmatch, filled)) and _is_total(cells, above):
                    yield row.line, Unsupported("it is a total of the rows above")
                else:
                    above.append(cells)
                    yield row.line, cells

    def _is_header(self, cells: list[str]) -> bool:
        return not _has_sizes(cells) and all(column_of(a) in (b, "") for a, b in zip(cells, self._header, strict=False))

    def _cells(self, row: CsvRow) -> dict[str, str]:
        if any(cell.strip() for cell in row.cells[len(self._header) :]):
            raise ValueError(f"{len(row.cells)} cells under a header of {len(self._header)}")
        cells = {name: cell for name, cell in zip(self._header, row.cells, strict=False) if cell.strip()}
        if self._is_of_old_tool and not _KNOWN.isdisjoint(cells):
            return _from_old_tool(cells)
        if self.holds_results:
            # The apostrophe kept a name from being a formula.
            return {name: re.sub(r"^'(?=\s*[-=+@])", "", cell) for name, cell in cells.items() if name in _KNOWN}
        inner = [line.split(self._delimiter) for cell in row.cells for line in cell.split("\n")[1:]]
        if any(_has_sizes(texts) and len(texts) >= len(_KNOWN & cells.keys()) for texts in inner):
            raise ValueError("a quote is not closed, so its cell takes in the next rows")
        if self._delimiter == ",":
            self._refuse_split_number(row.cells, cells)
        return cells

    def _refuse_split_number(self, texts: Sequence[str], cells: Mapping[str, str]) -> None:
        """A size such as 1,024 moves every later cell to the right. A leading zero shows it, or a size among notes."""
        is_shifted = any(_OF_NOTES.search(name) and cell.strip().isdecimal() for name, cell in cells.items())
        for name, (cell, following) in zip(self._header, pairwise(texts), strict=False):
            is_grouped = name in _KNOWN - {"name"} and re.fullmatch(r"[1-9]\d{0,2},\d{3}", f"{cell},{following}")
            if is_grouped and (is_shifted or following.startswith("0")):
                advice = "leave out the separator" + ", or put a word in the note" * is_shifted
                raise ValueError(f"{cell},{following} looks like one number; {advice}")


def _is_total(cells: Mapping[str, str], above: Sequence[Mapping[str, str]]) -> bool:
    """A row that is called a total is one unless it has sizes of its own."""
    sizes = {name: size for name in cells if name in FIELDS and (size := _size(cells, name))}
    are_sums = len(above) > 1 and all(size == sum(_size(row, name) for row in above) for name, size in sizes.items())
    return are_sums or not sizes


def _size(cells: Mapping[str, str], name: str) -> int:
    with suppress(ValueError):
        return 0 if FIELDS[name].metadata.get("text") else int(parse_field(name, cells.get(name, "")))
    return 0


def _from_old_tool(cells: Mapping[str, str]) -> dict[str, str]:
    """Reads a row of dispatch_profiler's, whose operands are a type and `t` (row-major) or `n` (column-major)."""
    operands = [cells.get(name, "").strip().lower() for name in ("lhs", "rhs", "result")]
    if bad := [cell for cell in operands if not re.fullmatch(r"\w+[tn]", cell)]:
        raise ValueError(f"an operand is written as f16t or f32n, not {bad[0]!r}")
    lhs, rhs, result = operands
    name = cells.get("operation", "")
    row = {"name": name, "dtype": lhs[:-1], "result_dtype": result[:-1], "batch": cells.get("batch_count", "1")}
    if window := _OLD_CONVOLUTION.match(name.strip().lower()):
        return row | window.groupdict() | {"op": "conv2d"}
    sizes = {name: cells[name] for name in "mnk" if name in cells}
    return {**sizes, **row, "op": "matmul", "trans_a": str(lhs[-1] == "n"), "trans_b": str(rhs[-1] == "n")}
