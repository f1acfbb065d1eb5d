"""Writes results as JSON, CSV, Markdown or HTML."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from tilegauge.core.errors import TilegaugeError
from tilegauge.core.overwrite import Kind, write_output
from tilegauge.records.result import JSON_FILE, Result
from tilegauge.report.csv_file import CSV_FILE, Sheet, editing
from tilegauge.report.markdown import result_markdown
from tilegauge.report.page import page_html, section_of

Named: TypeAlias = tuple[str, Result]  # the name of the file that it was read from; empty if it was just measured
KINDS = {
    "json": JSON_FILE,
    "csv": CSV_FILE,
    "markdown": Kind("a report", rb"### .*(<!-- tilegauge -->| \xc2\xb7 IREE \d[^\n]*)\s*$"),
    "html": Kind("a page", rb"\s*<!DOCTYPE html>.*? tilegauge</title>"),
}


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Reports a damaged file. `load` checks each value's type, but only use shows that a value is missing."""
    try:
        yield
    except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError) as error:
        if not name:
            raise
        fault = f"{error} is missing" if isinstance(error, KeyError) else "its values do not fit together"
        raise TilegaugeError(f"{name} is damaged: {fault}") from error


def rendered(results: Sequence[Named], format: str) -> str:
    if format == "json":
        if results[1:]:
            raise TilegaugeError("a JSON file holds one result; write several as CSV, Markdown or HTML")
        with reading(results[0][0]):
            return results[0][1].to_json()
    sheet, sections, documents = Sheet(), [], []
    for name, result in results:
        with reading(name):
            if format == "csv":
                sheet.add(result.results, result.tags)
            elif format == "html":
                sections.append(section_of(result, name))
            else:
                documents.append(result_markdown(result))
    if format == "html":
        with reading(" or ".join(name for name, _ in results)):
            return page_html(sections)
    return sheet.text() if format == "csv" else "\n".join(documents)


def write_results(path: Path, results: Sequence[Named], format: str, append: bool) -> None:
    if not append or format != "csv":
        write_output(path, KINDS[format], rendered(results, format))
    elif any(result.results for _, result in results):
        with editing(path, append) as sheet:
            for _, result in results:
                sheet.add(result.results, result.tags)
