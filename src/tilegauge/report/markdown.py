"""A result as Markdown, for a pull request."""

import re
from collections.abc import Iterator

from tilegauge.core.tables import Table
from tilegauge.core.units import printable
from tilegauge.records.result import Result
from tilegauge.report.by_kind import view_of
from tilegauge.report.view import cautions, circumstances

# GitHub takes 65,536 characters in a comment.
_MOST_ROWS = 150
_MOST_NOTES = 20
_FOLDED_OVER = 15  # rows
_JOINER = "&#8288;"  # shows as nothing


def escaped(text: str) -> str:
    """Escapes markup, and what GitHub makes of plain text: links, mentions, references and emoji."""
    text = printable(text).strip().replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    text = re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=^\d)[.)](?= )", r"\\\g<0>", text)
    return re.sub(r"(?<=[@#])(?=\w)|(?<=:)(?=//|[\w\\+-]+:)|(?<=www)(?=\.)", _JOINER, text)


def _table(table: Table) -> Iterator[str]:
    yield f"| {' | '.join(column.title for column in table.columns)} |"
    yield f"|{'|'.join('--:' if column.numeric else '---' for column in table.columns)}|"
    for cells in table.lines:
        yield f"| {' | '.join(f'**{cell.text}**' if cell.tone == 'bad' else escaped(cell.text) for cell in cells)} |"


def result_markdown(result: Result) -> str:
    view = view_of(result)
    blocks = [f"### {escaped(view.finding)}", "\n".join(f"- {escaped(detail)}" for detail in view.details)]
    blocks += [f"> {escaped(caution)}" for caution in cautions(result)]
    for number, table in enumerate(table.first(_MOST_ROWS) for table in view.tables):
        body = "\n".join(_table(table))
        if number and len(table.lines) > _FOLDED_OVER:
            body = f"<details><summary>{len(table.lines):,} rows</summary>\n\n{body}\n\n</details>"
        # The last notes speak of the whole table.
        notes = table.notes
        if len(notes) > _MOST_NOTES:
            notes = [*notes[: _MOST_NOTES - 4], "…", *notes[-3:]]
        title = f"**{escaped(table.title)}**" if number else ""
        blocks += [title, body, "\n".join(f"- {escaped(note)}" for note in notes)]
    blocks.append(escaped(" · ".join(circumstances(result))))
    return "\n\n".join(filter(None, blocks)) + "\n"
