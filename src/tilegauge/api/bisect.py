"""Finds the first IREE, or the fewest flags, at which a program's speed, its answer or its compile changes."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Unpack

from tilegauge.api.compare import compare, names_a_model
from tilegauge.api.comparing.judgement import CHANGES, Judgement, judge
from tilegauge.api.comparing.reproducer import notes_of
from tilegauge.api.comparing.rows import NOT_TIMED
from tilegauge.api.model_file import model_problem
from tilegauge.api.options import BisectOptions, FilePath, Listener, Progress, refuse_unknown
from tilegauge.api.reduce import ReduceRequest, check_reproducible, reproduce
from tilegauge.compiler.cache import using
from tilegauge.compiler.install import UnsupportedRelease
from tilegauge.core.errors import TilegaugeError, one_of
from tilegauge.core.fewest import fewest
from tilegauge.core.flags import expanded
from tilegauge.core.releases import find_iree, needs_install
from tilegauge.core.settings import FUNCTION_OPTIONS, Settings, split_words
from tilegauge.core.units import parse_seconds, parse_share
from tilegauge.frontends.formats import SOURCE_FILES, is_source
from tilegauge.frontends.problems import Problem
from tilegauge.records.result import Result
from tilegauge.records.schema import BisectRow, CompareRow, MachineRecord, Summary, untimed
from tilegauge.tuning.session import recorded_settings

_FEW = 4  # later IREEs, up to which each is tried in turn, so that a change that was undone is found too
_MOST_COMPARISONS = 3  # of one pair


def bisect(
    model: str | os.PathLike[str] | Problem,
    *,
    iree: Sequence[FilePath] = (),
    flags_b: str | Sequence[str] | None = None,
    only: Literal["speed", "answer", "compile"] | None = None,
    threshold: float | str = "10%",
    budget: float | str = "5s",
    output: str | os.PathLike[str] | None = None,
    on_progress: Listener | None = None,
    **options: Unpack[BisectOptions],
) -> Result[BisectRow]:
    """Gives a row for each IREE or set of flags that was held to the first, and the finding in `summary.first_change`.

    With two or more of `iree`, oldest first, that is the first one that differs from the oldest. Otherwise it is a list
    of the fewest flags that make the change which they all make: among `flags_b`, or else among `compile_flags`. It is
    None if nothing changes. A speed has changed if it is past `threshold`, in either direction, in two comparisons of
    up to `budget` each. The folder `output` gets a reproducer. Other `options` are as for `compare`.
    """
    refuse_unknown("bisect", options, BisectOptions)
    if only is not None and only not in CHANGES:
        raise TilegaugeError(f"only must be {one_of(only, CHANGES)}")
    irees = [iree] if isinstance(iree, str | os.PathLike) else list(iree)
    flags, shared = expanded(split_words(flags_b, "--flags-b")), dict(options)
    if irees[1:] and flags:
        raise TilegaugeError("bisect chooses among IREEs or among --flags-b; other --iree- flags go to every build")
    settings = Settings.of(options)
    if not irees[1:]:
        shared["iree"] = irees[0] if irees else None
        if not flags:
            flags, shared["compile_flags"] = list(settings.compile_flags), ()
        if not flags:
            raise TilegaugeError("give --iree twice or more, oldest first, or the compiler flags to choose among")
    terms = parse_share(threshold, "threshold"), parse_seconds(budget, "budget")
    search = _Search(model, shared, only, *terms, on_progress)
    if output is not None:
        check_reproducible(search.problem, Path(output))
    is_interrupted = False
    with using(settings.cache):
        try:
            if flags:
                search.among_flags(flags)
            else:
                search.among_irees(_checked_names(irees, settings.cache))
            if output is not None:
                search.write_reproducer(Path(output))
        except KeyboardInterrupt:
            is_interrupted = True
    recorded = recorded_settings(Settings.of(shared)) | {"threshold": terms[0], "budget_s": terms[1]}
    recorded["candidates"] = flags or [os.fspath(name) for name in irees]
    recorded["method"] = "flags" if flags else "irees"
    return Result("bisect", search.machine, recorded, search.rows, is_interrupted, search.summary).unless_interrupted()


def _checked_names(irees: Sequence[FilePath], cache: Path) -> list[str]:
    """Finds each IREE before anything is measured. Of many releases, only those that are tried get installed."""
    for name in irees:
        if len(irees) - 1 <= _FEW or not (isinstance(name, str) and needs_install(name, cache)):
            find_iree(name, cache)
    return [os.fspath(name) for name in irees]


class _Search:
    """One bisection. A side is the options of `compare` that set it apart, without their letter: `iree` or `flags`."""

    def __init__(
        self,
        model: str | os.PathLike[str] | Problem,
        options: Mapping[str, Any],
        only: str | None,
        threshold: float,
        budget_s: float,
        listener: Listener | None,
    ) -> None:
        self._model, self._options = model, options
        if isinstance(model, str | os.PathLike):
            if not names_a_model(model):
                raise TilegaugeError(f"{os.fspath(model)} is not a {SOURCE_FILES} file, a module or a tuned folder")
            self.problem: Problem = model_problem(model, options)
            if is_source(Path(model)) and not Settings.of(options).on_cpu:  # compare takes it only as a problem
                own = (*FUNCTION_OPTIONS, "cases", "dims", "feed_back")
                self._model, self._options = self.problem, {key: options[key] for key in options if key not in own}
        else:
            self.problem = model
        self._only, self._threshold, self._budget_s, self._listener = only, threshold, budget_s, listener
        self._found: tuple[Mapping[str, Any], Mapping[str, Any], Judgement] | None = None  # before and after
        self._expected_rows = 1
        self.rows: list[BisectRow] = []
        self.machine: MachineRecord = {}
        self.summary: Summary = {"first_change": None, "program": self.problem.name, "warnings": []}

    def among_irees(self, names: Sequence[str]) -> None:
        """Of many, the newest is tried first. If it differs, the rest are halved; that finds one place of change."""
        oldest, *waiting = names
        last_same, first, is_halving = oldest, None, len(waiting) > _FEW
        self._expected_rows = len(waiting).bit_length() + 1 if is_halving else len(waiting)
        while waiting:
            at = 0 if not is_halving else len(waiting) // 2 if first else len(waiting) - 1
            name = waiting.pop(at)
            found = self._judged(name, {"iree": oldest}, {"iree": name}, self._threshold, self._only)
            if found.change in CHANGES:
                first, waiting = (name, found), waiting[:at]
            elif found.change == "none" and is_halving and not first:
                is_halving = False  # a change may have come and gone
            elif found.change == "none":
                last_same, waiting = name, waiting[at:]
        if all(row["change"] == "unsupported" for row in self.rows):
            raise UnsupportedRelease(self.rows[0]["reason"])
        self.rows.sort(key=lambda row: names.index(row["name"]))
        if first:
            self._found = {"iree": last_same}, {"iree": first[0]}, first[1]
            self.summary |= {"first_change": first[0], "last_unchanged": last_same, "change": first[1].change}

    def among_flags(self, flags: Sequence[str]) -> None:
        """Fewer flags must make the same kind of change in the same direction, and at least half of one in speed."""
        self._expected_rows = 1 + 2 * len(flags).bit_length()
        whole = self._judged(" ".join(flags), {}, {"flags": flags}, self._threshold, self._only)
        if whole.change == "unsupported":
            raise UnsupportedRelease(self.rows[0]["reason"])
        if whole.change not in CHANGES:
            return
        half = max(self._threshold, math.sqrt(max(whole.ratio, 1 / whole.ratio)) - 1)
        judged = {tuple(flags): whole}

        def changes_alike(some: list[str]) -> bool:
            if tuple(some) not in judged:
                judged[tuple(some)] = self._judged(" ".join(some), {}, {"flags": some}, half, whole.change)
            return judged[tuple(some)].is_like(whole)

        kept = fewest(flags, changes_alike)
        self._found = {}, {"flags": kept}, judged[tuple(kept)]
        self.summary |= {"first_change": kept, "change": whole.change}

    def _judged(
        self, name: str, a: Mapping[str, Any], b: Mapping[str, Any], least: float, only: str | None
    ) -> Judgement:
        """Compares two sides, and adds their row. What rests on a clock must show twice, in new processes."""
        verdicts: list[Judgement] = []
        try:
            for attempt in range(_MOST_COMPARISONS):
                row = self._compared(name, a, b, self._budget_s * (1 + attempt))
                found = judge(row, self._threshold, least, only)
                if not found.may_be_noise or any(map(found.is_like, verdicts)):
                    break
                if found.change in CHANGES:
                    verdicts.append(found)
            else:
                found = Judgement("cannot tell")
        except UnsupportedRelease as error:
            refusal = untimed("refused", str(error))
            row = {"name": name, **refusal, **NOT_TIMED, "regression": False, "base_status": None}
            found = Judgement("unsupported")
        self.rows.append({**row, "name": name, "change": found.change})
        return found

    def _report(self, name: str, progress: Progress) -> None:
        if self._listener:
            total = max(self._expected_rows, len(self.rows) + 1)
            done = len(self.rows) + progress.problems_done / progress.problems
            self._listener(replace(progress, problem=name, problems_done=done, problems=total))

    def _compared(self, name: str, a: Mapping[str, Any], b: Mapping[str, Any], budget_s: float) -> CompareRow:
        options = {**self._options, **_lettered(a, b), "threshold": self._threshold, "budget": budget_s}
        result = compare(self._model, on_progress=lambda progress: self._report(name, progress), **options)
        self.machine = result.machine
        if result.results[0].get("crowded"):
            self.summary["warnings"] = ["other programs kept the cores busy, which can hide a change"]
        return result.results[0]

    def write_reproducer(self, output: Path) -> None:
        """The reproducer's B is the worse of the two sides around the change: after a gain, the older one."""
        warnings = self.summary.setdefault("warnings", [])
        if not self._found:
            warnings.append(f"nothing changes, so no reproducer was written to {output}")
            return
        before, after, found = self._found
        if found.figure:
            warnings.append(f"a reproducer cannot show a change in {found.figure}, so none was written to {output}")
            return
        a, b = (before, after) if found.is_worse else (after, before)
        row = self._compared("the reproducer", a, b, self._budget_s)
        ratio = (row["ratio"] or 1) if found.change == "speed" else 1
        options, notes = {**self._options, **_lettered(a, b)}, [_finding(before, after, found), *notes_of(row)]
        slowdown = ratio if ratio > 1 + self._threshold else None
        request = ReduceRequest(self.problem, output, options, self._threshold, ratio=slowdown, notes=notes)
        reduced = reproduce(request, self._listener)
        if "reproducer" in reduced:
            self.summary["reproducer"] = reduced["reproducer"]
        else:
            warnings.append(f"no reproducer was written: {reduced['reason']}")


def _lettered(a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{key}_{letter}": value for letter, side in (("a", a), ("b", b)) for key, value in side.items()}


def _finding(before: Mapping[str, Any], after: Mapping[str, Any], found: Judgement) -> str:
    """Returns the paragraph of the report that says what the search found."""
    change = f"The {found.change} gets {'worse' if found.is_worse else 'better'}"
    if "flags" in after:
        return f"{change} with `{' '.join(after['flags'])}`, and with no fewer of the flags that were tried."
    return (
        f"{change} from IREE {before['iree']} to {after['iree']}; the latter is {'B' if found.is_worse else 'A'} here."
    )
