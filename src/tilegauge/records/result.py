"""The record that every verb produces, and its JSON file."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, TypeAlias

from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import RESULT_FILE, read_whole
from tilegauge.records.schema import first_fault

# Raise this only with a migration in `load`: files of every earlier format must keep opening.
FORMAT = 1
_LARGEST_BYTES = 512 << 20

Status: TypeAlias = Literal["ok", "compiled", "unverified", "wrong", "compile_failed", "crashed", "timed_out"]
FAILED = frozenset({"wrong", "compile_failed", "crashed", "timed_out"})
Row: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Result:
    """What a run measured. `results` holds a dictionary for each row, with the keys of the JSON file.

    `summary` holds what a comparison found over all its rows, and `tags` the user's own labels for the run.
    """

    kind: str
    machine: dict[str, Any]
    settings: dict[str, Any]
    results: list[Row] = field(default_factory=list)
    interrupted: bool = False
    summary: dict[str, Any] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)

    @property
    def failed(self) -> list[Row]:
        """The rows that were wrong, did not compile, crashed or timed out."""
        return [row for row in self.results if row["status"] in FAILED]

    @property
    def regressions(self) -> list[Row]:
        """What a comparison found slower or larger past its threshold, or no longer working."""
        return [row for row in (*self.results, self.summary.get("memory", {})) if row.get("regression")]

    def _repr_html_(self) -> str:
        # Notebooks look for this method on the record itself, though drawing belongs to a layer above.
        html: str = import_module("tilegauge.report.notebook").result_html(self)
        return html

    def to_json(self) -> str:
        left_out = {"results", *(key for key in ("summary", "tags") if not getattr(self, key))}
        head = {"format": FORMAT, **{key: value for key, value in vars(self).items() if key not in left_out}}
        # A row a line: the file stays readable and diffable, and samples do not take a line each.
        fields = "".join(f"  {json.dumps(key)}: {json.dumps(value)},\n" for key, value in head.items())
        rows = ",\n".join(f"    {json.dumps(row, allow_nan=False)}" for row in self.results)
        return f'{{\n{fields}  "results": [\n{rows}\n  ]\n}}\n'


class Interrupted(KeyboardInterrupt):
    """Ctrl-C ended the run. `result` holds the rows that were finished."""

    def __init__(self, result: Result) -> None:
        super().__init__()
        self.result = result


def load(path: str | os.PathLike[str]) -> Result:
    """Opens a result file, or the `result.json` of a folder that `tune` wrote."""
    file = Path(path) / RESULT_FILE if Path(path).is_dir() else Path(path)
    try:
        data = json.loads(read_whole(file, _LARGEST_BYTES))
        if data["format"] > FORMAT:
            raise TilegaugeError(f"{file} has format {data['format']}, which needs a newer tilegauge")
        if fault := first_fault(data):
            raise TilegaugeError(f"{file} is damaged: {fault}")
        optional = {key: data[key] for key in ("interrupted", "summary", "tags") if key in data}
        for row in data["results"]:
            for key, absent in (("reason", ""), ("median_ns", None), ("samples_ns", list[int]())):
                row.setdefault(key, absent)
        return Result(data["kind"], data["machine"], data.get("settings", {}), data["results"], **optional)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise TilegaugeError(f"{file} is damaged, or is not a tilegauge result") from error
