"""Rows as CSV, in a new file or under those that a file already has."""

import csv
import io
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

from tilegauge.core.csv_rows import csv_rows, split_line
from tilegauge.core.errors import TilegaugeError, explained
from tilegauge.core.files import locked, read_text, read_whole
from tilegauge.core.overwrite import Kind, replacing_output
from tilegauge.records.schema import Status

_FIRST = ("name", "op", "config", "status", "reason", "median_ns")
_OF_CAPTURES = ("_ns", "_ordinal", "_length", "capture_complete")  # how some columns of a capture's records end


def cell_text(value: object) -> str:
    if not isinstance(value, str):
        return "" if value is None else str(value)
    text = value.replace("\0", "\\x00").encode(errors="backslashreplace").decode()
    # A spreadsheet would run such text as a formula.
    return f"'{text}" if text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@")) else text


@dataclass
class Sheet:
    """Cells as they stand in the file, and the file's dialect, which a spreadsheet may have changed."""

    header: list[str] = field(default_factory=list)
    lines: list[list[str]] = field(default_factory=list)
    delimiter: str = ","
    line_end: str = "\n"
    marked: bool = False  # a file that was not plain UTF-8 gets a byte order mark, so that spreadsheets read it right
    more: Iterable[str] = ()  # text that follows the lines in a file, and is too long to hold

    def keys_for(self, found: Collection[str], tags: Mapping[str, str]) -> tuple[list[str | None], dict[str, str]]:
        """Makes room for rows with these keys. A new column goes last, and is empty in earlier lines.

        Returns the key of each column, and the tags under their keys.
        """
        labels = {f"tag_{key}" if key in found else key: value for key, value in tags.items()}
        keys = {cell_text(key): key for key in (*labels, *(key for key in _FIRST if key in found), *found)}
        self.header += [title for title in keys if title not in self.header]
        self.lines = [line + [""] * (len(self.header) - len(line)) for line in self.lines]
        return list(map(keys.get, self.header)), labels

    def add(self, rows: Sequence[Mapping[str, object]], tags: Mapping[str, str]) -> None:
        """Adds the rows, with each cell under its column."""
        nested = {key for row in rows for key, value in row.items() if isinstance(value, list | dict)}
        keys, labels = self.keys_for(dict.fromkeys(key for row in rows for key in row if key not in nested), tags)
        for values in ({**row, **labels} for row in rows):
            self.lines.append(["" if key is None else cell_text(values.get(key)) for key in keys])

    def text(self) -> str:
        return "".join(self.joined(cells) + self.line_end for cells in (self.header, *self.lines))

    def joined(self, cells: Iterable[str]) -> str:
        # Python quotes only the line ends that it is told to write, so it is told both.
        text = io.StringIO()
        csv.writer(text, delimiter=self.delimiter, lineterminator="\r\n").writerow(cells)
        return text.getvalue()[:-2]


def read_sheet(path: Path) -> Sheet:
    """Reads the file to append to. Refuses one under which more rows would be out of place."""
    text = read_text(path) if path.is_file() else ""
    lines = io.StringIO(text, newline="").readlines()
    if not (first := next((line for line in lines if any(map(str.isalnum, line))), "")):
        return Sheet()
    delimiter, _ = split_line(first)
    refusal = f"cannot append to {path}"
    header, *rows = csv_rows(refusal, lines, delimiter)
    if len(set(header.cells)) < len(header.cells):
        raise TilegaugeError(f"{refusal}: its header has a column twice; mend it, or choose another file")
    if wide := next((row for row in rows if len(row.cells) > len(header.cells)), None):
        raise TilegaugeError(f"{refusal}: line {wide.line} has more cells than the header; mend it first")
    line_end, is_marked = "\r\n" if first.endswith("\r\n") else "\n", text.encode() != read_whole(path)
    return Sheet(header.cells, [row.cells for row in rows], delimiter, line_end, is_marked)


class _Rows(Kind):
    def includes(self, path: Path) -> bool:
        """The user may have added columns and removed some, so the words in a column of verdicts count too."""
        with suppress(TilegaugeError):
            sheet = read_sheet(path)
            columns = set(sheet.header)
            if {"name", "status"} <= columns:
                at = sheet.header.index("status")
                return all(line[at] in ("", *get_args(Status)) for line in sheet.lines if line[at:])
            is_of_capture = "type" in columns and any(title.endswith(_OF_CAPTURES) for title in columns)
            return not columns or is_of_capture or {"Verification", "Runtime(ms)"} <= columns
        return False


CSV_FILE = _Rows("a table of rows")


@contextmanager
def editing(path: Path, append: bool) -> Iterator[Sheet]:
    """Yields the file's sheet, or a new one, which then takes the file's place: a full disk or a kill loses nothing."""
    # The folder is locked, since the file itself is about to be replaced by another.
    with explained(f"cannot write {path}"), locked(path.resolve().parent):
        sheet = read_sheet(path) if append else Sheet()
        yield sheet
        with replacing_output(path, CSV_FILE, adds=append) as stream:
            stream.write(sheet.text().encode("utf-8-sig" if sheet.marked else "utf-8"))
            stream.writelines(map(str.encode, sheet.more))
