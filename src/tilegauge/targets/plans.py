"""The builds of a model. Its parts are the matches that take a rewrite, and the dispatches that IREE forms itself."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from tilegauge.compiler.build import Binary, Build, Failure, SpecEntry
from tilegauge.compiler.rewrites import rewrites_text
from tilegauge.core.digest import digest
from tilegauge.core.units import plural
from tilegauge.ir.program import Program
from tilegauge.ir.reading.dispatch import Dispatch
from tilegauge.targets.matches import MatchChoices
from tilegauge.targets.space import Choices, Config, Knobs, Space
from tilegauge.targets.stock import with_stock_flags

REWRITTEN = "rewritten"  # the flags of every plan that is not stock
_SEEDS = 8


class ScheduleChoices(Choices, Protocol):
    dispatch: Dispatch

    def entry(self, config: Any, step: str) -> SpecEntry: ...


@dataclass(frozen=True)
class Plan:
    """Named sets of flags, and a configuration for some parts. The other parts are left to IREE."""

    options: tuple[str, ...]
    choices: tuple[tuple[str, Config], ...] = ()

    @classmethod
    def of(cls, choices: Mapping[str, Config]) -> Plan:
        return cls((REWRITTEN if choices else "default",), tuple(sorted(choices.items(), key=lambda item: item[0])))

    @property
    def _forms(self) -> list[str]:
        return [config.layout for name, config in self.choices if name.startswith("rewrite_")]

    @property
    def layout(self) -> str:
        return "+".join(sorted(set(self._forms)) or self.options)

    def knobs(self) -> Knobs:
        choices = {name: config.knobs() for name, config in self.choices}
        return {"options": list(self.options), "forms": self._forms, "choices": choices}

    def with_sizes(self, text: str) -> Plan:
        """A plan's name holds no sizes of its own."""
        return self

    def __str__(self) -> str:
        if not self.choices:
            return "+".join(self.options)
        counts = [f"{count} {form}" for form, count in sorted(Counter(self._forms).items())]
        if schedules := len(self.choices) - len(self._forms):
            counts.append(plural(schedules, "schedule"))
        # Plans with equal counts must still have names of their own.
        which = str(self.choices[0][1]) if len(self.choices) == 1 else f"#{digest(self.knobs())[:6]}"
        return f"{REWRITTEN} ({', '.join(counts)}) {which}"


class PlanSpace:
    def __init__(
        self,
        program: Program,
        flags: tuple[str, ...],
        stock: Sequence[tuple[str, ...]],
        rewrites: Sequence[MatchChoices],
        schedules: Callable[[Dispatch], ScheduleChoices | None],
        times_dispatches: bool = False,
        folds_at_once: bool = False,
    ) -> None:
        """`flags` are the target's. `schedules` gives a dispatch's choices, if it has any. `Build` has the last."""
        self._times_dispatches, self._folds_at_once = times_dispatches, folds_at_once
        self._program, self._flags, self._stock, self._schedules_of = program, flags, stock, schedules
        usable = [choices for choices in rewrites if choices.seeds()]
        self.rewrites = {f"rewrite_{number}": choices for number, choices in enumerate(usable)}
        self.schedules: dict[str, ScheduleChoices] = {}
        self._builds: dict[Plan, Build] = {}

    @property
    def parts(self) -> dict[str, Choices]:
        return {**self.rewrites, **self.schedules}

    def discover(self, binary: Binary) -> None:
        """Makes a part of each dispatch that IREE formed in the build, and that is not like an earlier one."""
        for dispatch in binary.dispatches.values():
            if dispatch.step or self._part_of(dispatch) or not (choices := self._schedules_of(dispatch)):
                continue
            name = re.sub(r"[^A-Za-z0-9_]", "_", f"dispatch_{dispatch.name.partition('_dispatch_')[2]}")[:80]
            self.schedules[f"{name}_{len(self.schedules)}" if name in self.schedules else name] = choices

    def _part_of(self, dispatch: Dispatch) -> str | None:
        return {part.dispatch.patterns: name for name, part in self.schedules.items()}.get(dispatch.patterns)

    def calls(self, binary: Binary, profiled: Mapping[str, float]) -> dict[str, Mapping[str, float]]:
        """Returns how often each part calls each dispatch, given all the calls of each in a profile."""
        calls: dict[str, Mapping[str, float]] = dict(binary.rewritten)
        for name, dispatch in binary.dispatches.items():
            if not dispatch.is_ours and (part := self._part_of(dispatch)):
                calls[part] = {**calls.get(part, {}), name: profiled.get(name, 0)}
        return calls

    def not_in_force(self, plan: Plan, binary: Binary) -> list[str]:
        """Returns the plan's parts whose configuration IREE did not apply."""
        rewritten = [name for name, _ in plan.choices if name in self.rewrites]
        return [*(name for name in rewritten if name not in binary.rewritten), *binary.dropped]

    def stock(self) -> list[Plan]:
        return [Plan(options) for options in self._stock]

    def seeds(self) -> list[Plan]:
        """The first has each match's likeliest rewrite, the second its next, and so on."""
        ranked = {name: part.seeds() for name, part in self.rewrites.items()}
        places = range(min(_SEEDS, max(map(len, ranked.values()), default=0)))
        return [Plan.of({name: seeds[min(at, len(seeds) - 1)] for name, seeds in ranked.items()}) for at in places]

    def neighbours(self, config: Plan) -> list[Plan]:
        chosen = dict(config.choices)
        moves = [{name: near} for name in chosen for near in self.parts[name].neighbours(chosen[name])]
        return [Plan.of(chosen | move) for move in moves]

    def restore(self, knobs: Knobs) -> Plan:
        """Raises KeyError if the plan has a part that has not been discovered."""
        choices = {name: self.parts[name].restore(own) for name, own in knobs["choices"].items()}
        return Plan.of(choices) if choices else Plan(tuple(knobs["options"]))

    def build(self, config: Plan) -> Build:
        if config not in self._builds:
            swaps = [self.rewrites[name].swap(own, name) for name, own in config.choices if name in self.rewrites]
            entries = [self.schedules[name].entry(own, name) for name, own in config.choices if name in self.schedules]
            source, function = self._program.source, self._program.function
            flags, kernels = with_stock_flags(self._flags, config.options), [k for s in swaps for k in s.triton_kernels]
            build = Build(source, flags, tuple(entries), function, rewrites=rewrites_text(swaps, self._folds_at_once))
            build = replace(build, weights=self._program.weights_file, triton_kernels=tuple(kernels))
            self._builds[config] = replace(build, times_dispatches=self._times_dispatches)
        return self._builds[config]


def if_in_force(space: Space, config: Config, compiled: Binary | Failure) -> Binary | Failure:
    """Turns a plan's binary into a failure if IREE left out any of the plan's choices."""
    if not (isinstance(compiled, Binary) and isinstance(space, PlanSpace) and isinstance(config, Plan)):
        return compiled
    idle = space.not_in_force(config, compiled)
    return Failure("compile_failed", f"IREE did not apply {', '.join(idle)}") if idle else compiled
