"""An account as Markdown, for a pull request."""

import re
from collections.abc import Iterator, Sequence

from tilegauge.core.tables import ShownTable
from tilegauge.core.units import printable
from tilegauge.records.result import Result
from tilegauge.report.account import Fact, Listing, split_at_code
from tilegauge.report.by_kind import account_of
from tilegauge.report.circumstances import cautions, circumstances

# GitHub takes 65,536 characters in a comment.
_MOST_ROWS = 150
_MOST_NOTES = 20
_FOLDED_OVER = 15  # rows
_JOINER = "&#8288;"  # shows as nothing


def escaped(text: str) -> str:
    """Escapes markup, and what GitHub makes of plain text: links, mentions, references and emoji."""
    return _inert(printable(text).strip())


def _inert(text: str) -> str:
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    text = re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=^\d)[.)](?= )", r"\\\g<0>", text)
    return re.sub(r"(?<=[@#])(?=\w)|(?<=:)(?=//|[\w\\+-]+:)|(?<=www)(?=\.)", _JOINER, text)


def _prose(sentence: str) -> str:
    pieces = split_at_code(printable(sentence).strip())
    return "".join(f"`{piece}`" if is_code else _inert(piece) for piece, is_code in pieces)


def _facts(facts: Sequence[Fact]) -> str:
    return "\n".join(f"- **{escaped(fact.label)}**: {' '.join(map(_prose, fact.sentences))}" for fact in facts)


def _table(table: ShownTable, may_fold: bool) -> Iterator[str]:
    lines = [
        f"| {' | '.join(column.title for column in table.columns)} |",
        f"|{'|'.join('--:' if column.numeric else '---' for column in table.columns)}|",
    ]
    for cells in table.lines:
        texts = (f"**{escaped(cell.text)}**" if cell.tone == "bad" else escaped(cell.text) for cell in cells)
        lines.append(f"| {' | '.join(texts)} |")
    body = "\n".join(lines)
    if may_fold and len(table.lines) > _FOLDED_OVER:
        body = f"<details><summary>{len(table.lines):,} rows</summary>\n\n{body}\n\n</details>"
    yield body
    notes = table.notes
    if len(notes) > _MOST_NOTES:  # the last ones speak of the whole table
        notes = [*notes[: _MOST_NOTES - 4], "…", *notes[-3:]]
    yield "\n".join(f"- {_prose(note)}" for note in notes)


def _listing(lines: Sequence[str]) -> str:
    """The fence is longer than any run of backticks that could close it."""
    rest = [f"… and {len(lines) - _MOST_ROWS:,} more lines"] if lines[_MOST_ROWS:] else []
    text = "\n".join(map(printable, [*lines[:_MOST_ROWS], *rest]))
    fence = "```" + max(re.findall("`+", text), key=len, default="")
    return f"{fence}\n{text}\n{fence}"


def result_markdown(result: Result) -> str:
    account = account_of(result)
    blocks = [f"### {escaped(account.headline)}", _prose(account.summary), _facts(account.facts)]
    blocks += [f"> {_prose(caution)}" for caution in cautions(result)]
    for number, exhibit in enumerate((*account.explanations, *account.exhibits)):
        blocks.append(f"**{escaped(exhibit.title)}**")
        if isinstance(exhibit, ShownTable):
            blocks += _table(exhibit.first(_MOST_ROWS), may_fold=number > 0)
        elif isinstance(exhibit, Listing):
            blocks.append(_listing(exhibit.lines))
        else:
            blocks.append(_facts(exhibit.facts))
    blocks += [escaped(" · ".join(circumstances(result))), "<!-- tilegauge -->"]
    return "\n\n".join(filter(None, blocks)) + "\n"
