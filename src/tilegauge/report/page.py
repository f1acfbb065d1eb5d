"""Accounts as one HTML file that needs nothing else."""

import base64
import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from importlib import resources
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from tilegauge.core.errors import TilegaugeError
from tilegauge.core.tables import ShownTable
from tilegauge.core.units import printable
from tilegauge.records.result import Result
from tilegauge.report.account import Account, split_at_code
from tilegauge.report.by_kind import account_of
from tilegauge.report.charts import Chart, Plot
from tilegauge.report.circumstances import cautions, circumstances

_TEMPLATES = resources.files("tilegauge.report") / "templates"


class Section(NamedTuple):
    name: str  # the path of the result's file, if it was read from one
    account: Account
    cautions: list[str]
    circumstances: list[str]
    charts: list[Chart]


def check_installed() -> None:
    if not (find_spec("jinja2") and find_spec("plotly")):
        raise TilegaugeError('a page needs the "report" extra; run `pip install jinja2 plotly`')


def section_of(result: Result, name: str = "") -> Section:
    account = account_of(result)
    exhibits = [_name_first(exhibit) if isinstance(exhibit, ShownTable) else exhibit for exhibit in account.exhibits]
    account = replace(account, exhibits=exhibits)
    return Section(name, account, cautions(result), circumstances(result), list(filter(None, account.charts())))


def _name_first(table: ShownTable) -> ShownTable:
    """A terminal has a kernel's name last, where its length moves no figure. A page can wrap it."""
    if not (at := next((at for at, column in enumerate(table.columns) if column.key == "name"), 0)):
        return table
    order = [at, *range(at), *range(at + 1, len(table.columns))]
    lines = [[line[own] for own in order] for line in table.lines]
    return replace(table, columns=[table.columns[own] for own in order], lines=lines)


def _distinct_names(sections: Sequence[Section]) -> list[str]:
    """Returns the shortest ends of the files' paths that tell them apart."""
    paths = [Path(section.name).parts for section in sections]
    names = []
    for path in paths:
        others, length = set(paths) - {path}, 1
        while any(other[-length:] == path[-length:] for other in others):
            length += 1
        names.append(str(Path(*path[-length:])) if path else "")
    return names


def _plotly_script() -> str:
    # Read as a file: importing the package takes longer than all the rest.
    spec = find_spec("plotly")
    assert spec and spec.origin
    try:
        return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_text(encoding="utf-8")
    except OSError as error:
        raise TilegaugeError("plotly is installed without its script; run `pip install --upgrade plotly`") from error


def page_html(sections: Sequence[Section]) -> str:
    check_installed()
    import jinja2
    from markupsafe import Markup

    def shown(value: object) -> object:
        return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value

    def plot_json(plot: Plot) -> Markup:
        data = json.dumps({"traces": plot.traces, "layout": plot.layout}, separators=(",", ":"), allow_nan=False)
        return Markup(data.replace("<", "\\u003c"))

    def read(name: str) -> str:
        return (_TEMPLATES / name).read_text(encoding="utf-8")

    has_plots = any(isinstance(chart, Plot) for section in sections for chart in section.charts)
    scripts = [Markup(_plotly_script() if has_plots else ""), Markup(read("page.js"))]
    # The page's policy lets these two scripts run and nothing else, and lets nothing be fetched.
    hashes = [base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts]
    environment = jinja2.Environment(autoescape=True, finalize=shown, trim_blocks=True, lstrip_blocks=True)
    environment.globals |= {"plot_json": plot_json, "split_at_code": split_at_code}
    named = [section._replace(name=name) for section, name in zip(sections, _distinct_names(sections), strict=True)]
    page, style = environment.from_string(read("page.html")), Markup(read("page.css"))
    return page.render(sections=named, style=style, scripts=scripts, hashes=hashes, today=datetime.now(UTC).date())
