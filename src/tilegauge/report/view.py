"""What there is to say about a result, whatever it is then drawn with."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import import_module
from typing import NamedTuple, Protocol

from tilegauge.core.units import plural
from tilegauge.records.result import Result
from tilegauge.report.charts import Chart
from tilegauge.report.tables import Table, warnings

KINDS = ("bench", "tune", "profile", "capture", "compare")  # each is a module of `report.kinds`


class Figure(NamedTuple):
    label: str
    value: str
    detail: str = ""


@dataclass(frozen=True)
class View:
    title: str
    finding: str
    tone: str = ""  # good, unsure or bad
    details: list[str] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    tables: list[tuple[str, Table]] = field(default_factory=list)


class Kind(Protocol):
    def view(self, result: Result) -> View: ...

    def charts(self, result: Result) -> Iterator[Chart | None]: ...


def _kind(result: Result) -> Kind:
    return import_module(f"tilegauge.report.kinds.{result.kind if result.kind in KINDS else 'other'}")


def view_of(result: Result) -> View:
    kind = _kind(result)
    if result.results or result.kind == "capture":
        return kind.view(result)
    return View(result.kind.capitalize(), "Nothing was measured", "unsure")


def charts_of(result: Result) -> list[Chart]:
    return list(filter(None, _kind(result).charts(result))) if result.results else []


def cautions(result: Result) -> list[str]:
    """As sentences, for a document that goes on without the terminal's warnings."""
    found = [*(["the run was interrupted, so it may lack rows"] if result.interrupted else []), *warnings(result)]
    return [f"Warning: {text}." for text in found]


def circumstances(result: Result) -> list[str]:
    """What it ran on. The host's name is left out, since a page gets passed around."""
    machine, settings = result.machine, result.settings
    versions = dict.fromkeys(str(machine[key]) for key in ("iree_compiler", "iree_runtime") if machine.get(key))
    facts = [
        machine.get("cpu"),
        machine.get("arch"),
        settings.get("target") != "cpu" and settings.get("target"),
        settings.get("threads") and plural(settings["threads"], "thread"),  # type: ignore[arg-type]
        versions and f"IREE {', runtime '.join(versions)}",
        settings.get("cold") and "cold caches",
        *(settings.get("compile_flags") or ()),
        *(f"{key}={value}" for key, value in result.tags.items()),
    ]
    return [str(fact) for fact in facts if fact]
