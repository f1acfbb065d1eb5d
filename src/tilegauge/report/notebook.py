"""A result as plain HTML tables, which a notebook styles itself. It needs no extra."""

import html

from tilegauge.capture.overview import capture_result
from tilegauge.capture.tables import Capture
from tilegauge.core.tables import Table
from tilegauge.core.units import printable
from tilegauge.records.result import Result
from tilegauge.report.by_kind import view_of
from tilegauge.report.view import cautions

_MOST_ROWS = 60


def _element(tag: str, text: str, numeric: bool = False) -> str:
    return f'<{tag} style="text-align:{"right" if numeric else "left"}">{html.escape(printable(text))}</{tag}>'


def _table(table: Table) -> str:
    table = table.first(_MOST_ROWS)
    head = "".join(_element("th", column.title, column.numeric) for column in table.columns)
    body = ""
    for line in table.lines:
        cells = (_element("td", cell.text, column.numeric) for cell, column in zip(line, table.columns, strict=True))
        body += f"<tr>{''.join(cells)}</tr>"
    notes = "".join(_element("p", note) for note in table.notes[:_MOST_ROWS])
    caption = _element("caption", table.title)
    return f"<table>{caption}<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>{notes}"


def record_html(record: Result | Capture) -> str:
    result = capture_result(record) if isinstance(record, Capture) else record
    view = view_of(result)
    parts = [_element("h4", view.finding), *(_element("p", text) for text in (*view.details, *cautions(result)))]
    parts += map(_table, view.tables)
    # Without these classes, a notebook would typeset whatever stands between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
