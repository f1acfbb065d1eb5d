"""An account as plain HTML tables, which a notebook styles itself. It needs no extra."""

import html
from collections.abc import Sequence

from tilegauge.capture.overview import capture_result
from tilegauge.capture.tables import Capture
from tilegauge.core.units import printable
from tilegauge.records.result import Result
from tilegauge.report.account import Exhibit, Fact, Facts, Listing, split_at_code
from tilegauge.report.by_kind import account_of
from tilegauge.report.circumstances import cautions

_MOST_ROWS = 60


def _element(tag: str, text: str, numeric: bool = False) -> str:
    return f'<{tag} style="text-align:{"right" if numeric else "left"}">{html.escape(printable(text))}</{tag}>'


def _prose(tag: str, sentences: Sequence[str]) -> str:
    pieces = (piece for sentence in sentences for piece in [*split_at_code(sentence), (" ", False)])
    body = "".join(_element("code", piece) if is_code else html.escape(printable(piece)) for piece, is_code in pieces)
    return f'<{tag} style="text-align:left">{body}</{tag}>'


def _facts(facts: Sequence[Fact]) -> str:
    return "".join(f"<tr>{_element('th', fact.label)}{_prose('td', fact.sentences)}</tr>" for fact in facts)


def _exhibit(exhibit: Exhibit) -> str:
    caption = _element("caption", exhibit.title)
    if isinstance(exhibit, Listing):
        text = "\n".join(map(printable, exhibit.lines))
        return f"{_element('p', exhibit.title)}<pre>{html.escape(text)}</pre>"
    if isinstance(exhibit, Facts):
        return f"<table>{caption}{_facts(exhibit.facts)}</table>"
    table = exhibit.first(_MOST_ROWS)
    head, body = "".join(_element("th", column.title, column.numeric) for column in table.columns), ""
    for line in table.lines:
        cells = (_element("td", cell.text, column.numeric) for cell, column in zip(line, table.columns, strict=True))
        body += f"<tr>{''.join(cells)}</tr>"
    notes = "".join(_prose("p", [note]) for note in table.notes[:_MOST_ROWS])
    return f"<table>{caption}<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>{notes}"


def record_html(record: Result | Capture) -> str:
    result = capture_result(record) if isinstance(record, Capture) else record
    account = account_of(result)
    blocks = [_element("h4", account.headline)]
    blocks += [_prose("p", [text]) for text in (account.summary, *cautions(result)) if text]
    blocks += [f"<table>{_facts(account.facts)}</table>", *map(_exhibit, (*account.explanations, *account.exhibits))]
    # Without these classes, a notebook would typeset whatever stands between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(blocks)}</div>'
