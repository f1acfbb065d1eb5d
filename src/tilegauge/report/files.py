"""Writes results as JSON, CSV, Markdown or HTML."""

from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import TypeAlias

from tilegauge.core.errors import TilegaugeError
from tilegauge.core.overwrite import Kind, write_output
from tilegauge.records.result import JSON_FILE, Result
from tilegauge.report.csv_file import CSV_FILE, Sheet, cell_text, editing
from tilegauge.report.markdown import result_markdown
from tilegauge.report.page import page_html, section_of

Named: TypeAlias = tuple[str, Result]  # the name of the file that it was read from; empty if it was just measured
KINDS = {
    "json": JSON_FILE,
    "csv": CSV_FILE,
    "markdown": Kind("a report", rb"### .*((<!-- tilegauge -->| \xc2\xb7 IREE \d[^\n]*)\s*$|\| p90 \| p99 \| max \|)"),
    "html": Kind("a page", rb"\s*<!DOCTYPE html>.*? tilegauge</title>"),
}


def rendered(results: Sequence[Named], format: str) -> str:
    if format == "json":
        if results[1:]:
            raise TilegaugeError("a JSON file holds one result; write several as CSV, Markdown or HTML")
        return results[0][1].to_json()
    if format == "html":
        return page_html([section_of(result, name) for name, result in results])
    if format == "markdown":
        return "\n".join(result_markdown(result) for _, result in results)
    sheet = Sheet()
    for _, result in results:
        sheet.add(result.results, result.tags)
    return sheet.text()


def write_results(path: Path, results: Sequence[Named], format: str, append: bool) -> None:
    if not append or format != "csv":
        write_output(path, KINDS[format], rendered(results, format))
    elif any(result.results for _, result in results):
        with editing(path, append) as sheet:
            for _, result in results:
                _append(sheet, result)


def _append(sheet: Sheet, result: Result) -> None:
    """A sweep that carries on from an interrupted one adds only the rows that the file does not have from that."""
    count = len(sheet.lines)
    sheet.add(result.results, result.tags)
    if any(row.get("resumed") for row in result.results):
        written = {*map(cell_text, result.tags), *(key for row in result.results for key in row)} - {"resumed"}
        ours = [title in written for title in sheet.header]
        earlier = {tuple(compress(line, ours)) for line in sheet.lines[:count]}
        sheet.lines[count:] = [line for line in sheet.lines[count:] if tuple(compress(line, ours)) not in earlier]
