"""What there is to say about a result, whatever it is then drawn with."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tilegauge.core.units import plural
from tilegauge.records.result import Result
from tilegauge.report.tables import Table, warnings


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


def cautions(result: Result) -> list[str]:
    """Returns the warnings as sentences, for a document that is read without the terminal's."""
    found = ["the run was interrupted, so it may lack rows"] if result.interrupted else []
    return [f"Warning: {text}." for text in (*found, *warnings(result))]


def circumstances(result: Result) -> list[str]:
    """Says what the result was measured on. The host's name is left out, since a page gets passed around."""
    machine, settings = result.machine, result.settings
    versions = dict.fromkeys(filter(None, (machine.get("iree_compiler"), machine.get("iree_runtime"))))
    threads = settings.get("threads")
    facts = [
        machine.get("cpu"),
        machine.get("arch"),
        settings.get("target") != "cpu" and settings.get("target"),
        threads and plural(threads, "thread"),
        versions and f"IREE {', runtime '.join(versions)}",
        settings.get("cold") and "cold caches",
        *(settings.get("compile_flags") or ()),
        *(f"{key}={value}" for key, value in result.tags.items()),
    ]
    return [str(fact) for fact in facts if fact]
