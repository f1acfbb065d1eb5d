"""The record that every verb produces, and its JSON file."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import msgspec

from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import RESULT_FILE, read_whole
from tilegauge.core.notebook import ShownInNotebooks
from tilegauge.core.overwrite import Kind
from tilegauge.records.schema import ROW_TYPES, BaseRow, MachineRecord, SettingsRecord, Summary, TuneRow

# Raise this only with a migration in `load`: files of every earlier format must keep opening.
FORMAT = 1
JSON_FILE = Kind("a result", rb'(?=.*?"format"\s*:\s*\d)(?=.*?"kind"\s*:)(?=.*?"machine"\s*:)')
_LARGEST_BYTES = 512 << 20

FAILED = frozenset({"wrong", "compile_failed", "crashed", "timed_out", "refused"})

if TYPE_CHECKING:
    import typing_extensions

    # A plain `Result` is of any kind, as one from a file is. Python has such defaults only from 3.13.
    R = typing_extensions.TypeVar("R", bound=BaseRow, covariant=True, default=Any)
else:
    R = TypeVar("R")


@dataclass(frozen=True)
class Result(ShownInNotebooks, Generic[R]):
    """What a run measured. `results` holds a dictionary for each row, with the keys of the JSON file.

    `summary` holds what a comparison found over all its rows, and `tags` the user's own labels for the run.
    """

    kind: str
    machine: MachineRecord
    settings: SettingsRecord
    results: list[R] = field(default_factory=list)
    interrupted: bool = False
    summary: Summary = field(default_factory=Summary)
    tags: dict[str, str] = field(default_factory=dict)
    created: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"), compare=False)

    @property
    def failed(self) -> list[R]:
        """The rows that were wrong, did not compile, crashed, timed out or refused their inputs."""
        return [row for row in self.results if row["status"] in FAILED]

    @property
    def regressions(self) -> list[Any]:
        """What a comparison found slower or larger past its threshold, or no longer working."""
        rows: list[Any] = [*self.results, self.summary.get("memory", {}), self.summary.get("call", {})]
        return [row for row in rows if row.get("regression")]

    def tagged(self, tags: Mapping[str, str]) -> Self:
        """Returns a copy that has these tags too."""
        return replace(self, tags={**self.tags, **tags})

    def unless_interrupted(self) -> Self:
        """Returns the result of a run that came to its end. Any other is raised, in an Interrupted."""
        if self.interrupted:
            raise Interrupted(self)
        return self

    def to_json(self) -> str:
        left_out = {"results", *(key for key in ("summary", "tags", "created") if not getattr(self, key))}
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
        data.setdefault("settings", {})
        data.setdefault("created", "")
        for row in data["results"]:
            row.setdefault("reason", "")
            row.setdefault("median_ns", None)
            row.setdefault("samples_ns", [])
        # This only checks. msgspec's copy would lack the keys that a later release has added.
        msgspec.convert(data, Result[ROW_TYPES.get(data["kind"], BaseRow)])  # type: ignore[misc]
    except msgspec.ValidationError as error:
        raise TilegaugeError(f"{file} is damaged: {error}") from error
    except json.JSONDecodeError as error:
        raise TilegaugeError(f"{file} is damaged at line {error.lineno}, column {error.colno}: {error.msg}") from error
    except KeyError as error:
        raise TilegaugeError(f"{file} is damaged, or is not a tilegauge result: it has no {error}") from error
    except (ValueError, AttributeError, TypeError, RecursionError) as error:
        raise TilegaugeError(f"{file} is damaged, or is not a tilegauge result") from error
    return Result(**{key: value for key, value in data.items() if key in Result.__dataclass_fields__})


def listing_of(folder: Path) -> tuple[Result[TuneRow], TuneRow] | None:
    """Returns the result that lies beside a delivered folder, and the folder's row in it, unless it was moved alone."""
    folder = folder.resolve()
    with suppress(TilegaugeError):
        result = load(folder.parent / RESULT_FILE)
        return next(((result, row) for row in result.results if row.get("folder") == folder.name), None)
    return None
