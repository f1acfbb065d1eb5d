"""A result as plain HTML tables, which a notebook styles itself. It needs no extra."""

import html

from tilegauge.capture.overview import capture_result
from tilegauge.capture.tables import Capture
from tilegauge.core.units import printable
from tilegauge.records.result import Result
from tilegauge.report.by_kind import view_of
from tilegauge.report.view import Table, cautions

_MOST_ROWS = 60


def _element(tag: str, text: str, numeric: bool = False) -> str:
    return f'<{tag} style="text-align:{"right" if numeric else "left"}">{html.escape(printable(text))}</{tag}>'


def _table(table: Table) -> str:
    def line(tag: str, cells: list[str]) -> str:
        pairs = zip(table.columns, cells, strict=True)
        return f"<tr>{''.join(_element(tag, cell, column.numeric) for column, cell in pairs)}</tr>"

    head = line("th", [column.title for column in table.columns])
    body = "".join(line("td", cells) for cells in table.cells[:_MOST_ROWS])
    rest = [f"{len(table.cells) - _MOST_ROWS:,} more rows are left out."] if table.cells[_MOST_ROWS:] else []
    notes = "".join(_element("p", note) for note in (*rest, *table.notes[:_MOST_ROWS]))
    return f"<table>{_element('caption', table.title)}<thead>{head}</thead><tbody>{body}</tbody></table>{notes}"


def record_html(record: Result | Capture) -> str:
    result = capture_result(record) if isinstance(record, Capture) else record
    view = view_of(result)
    parts = [_element("h4", view.finding), *(_element("p", text) for text in (*view.details, *cautions(result)))]
    parts += map(_table, view.tables)
    # Without these classes, a notebook would typeset whatever stands between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
