"""Results as one HTML file that needs nothing else."""

import base64
import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from importlib import resources
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from tilegauge.core.errors import TilegaugeError
from tilegauge.core.units import printable
from tilegauge.records.result import Result
from tilegauge.report.by_kind import charts_of, view_of
from tilegauge.report.charts import Chart
from tilegauge.report.view import View, cautions, circumstances

_TEMPLATES = resources.files("tilegauge.report") / "templates"


class Section(NamedTuple):
    name: str
    view: View
    cautions: list[str]
    circumstances: list[str]
    charts: list[Chart]


def check_installed() -> None:
    if not (find_spec("jinja2") and find_spec("plotly")):
        raise TilegaugeError('a page needs the "report" extra; run `pip install jinja2 plotly`')


def section_of(result: Result, name: str = "") -> Section:
    return Section(name, view_of(result), cautions(result), circumstances(result), _without_gaps(charts_of(result)))


def _without_gaps(charts: Sequence[Chart]) -> list[Chart]:
    """Widens each narrow chart that finds no partner to stand beside."""
    laid: list[Chart] = []
    waiting = False
    for chart, following in zip(charts, [*charts[1:], None], strict=False):
        alone = not waiting and (following is None or following.wide)
        laid.append(replace(chart, wide=chart.wide or alone))
        waiting = not (waiting or laid[-1].wide)
    return laid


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

    def chart_json(chart: Chart) -> Markup:
        data = json.dumps({"traces": chart.traces, "layout": chart.layout}, separators=(",", ":"), allow_nan=False)
        return Markup(data.replace("<", "\\u003c"))

    def read(name: str) -> str:
        return (_TEMPLATES / name).read_text(encoding="utf-8")

    has_charts = any(section.charts for section in sections)
    scripts = [Markup(_plotly_script() if has_charts else ""), Markup(read("page.js"))]
    # The page's policy lets these two scripts run and nothing else, and lets nothing be fetched.
    hashes = [base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts]
    environment = jinja2.Environment(autoescape=True, finalize=shown, trim_blocks=True, lstrip_blocks=True)
    page, style = environment.from_string(read("page.html")), Markup(read("page.css"))
    return page.render(sections=sections, style=style, scripts=scripts, hashes=hashes, chart_json=chart_json)
