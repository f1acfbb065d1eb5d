"""The one reader of CSV, for lists of problems and for the files that rows are appended to."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from tilegauge.core.errors import TilegaugeError

_DELIMITERS = ",;\t|"


@dataclass(frozen=True)
class CsvRow:
    line: int  # where it begins, from 1
    cells: list[str]
    is_comment: bool = False


def split_line(line: str, score: Callable[[list[str]], int] = len) -> tuple[str, list[str]]:
    """Returns the delimiter that gives a line's cells the highest score, and those cells."""
    splits = [(delimiter, _loose_cells(line, delimiter)) for delimiter in _DELIMITERS]
    return max(splits, key=lambda split: score(split[1]))


def _loose_cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True), [])


def csv_rows(
    file: object, lines: Sequence[str], delimiter: str, start: int = 0, is_typed: bool = False
) -> Iterator[CsvRow]:
    """Yields the rows from the index `start` on. `file` names the file in an error.

    A file that `is_typed` by a person may have `#` comments, and spaces around its quoted cells.
    """
    rest, number = iter(lines[start:]), start + 1
    if is_typed:
        padding = re.compile(rf'(?<=") +(?={re.escape(delimiter)}|$)')
        rest = (padding.sub("", line) for line in rest)
    for line in rest:
        if is_typed and line.lstrip().startswith("#"):
            yield CsvRow(number, _loose_cells(line, delimiter), is_comment=True)
            number += 1
            continue
        reader = csv.reader(chain([line], rest), delimiter=delimiter, skipinitialspace=is_typed, strict=True)
        try:
            cells = next(reader)
        except csv.Error as error:
            raise TilegaugeError(f"{file}, line {number}: a quote is not closed ({error})") from None
        if any(cell.strip() for cell in cells):
            yield CsvRow(number, cells)
        number += reader.line_num
