"""The builds of a model. Its rules are for the matches that take a rewrite, and the dispatches that IREE forms."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from tilegauge.compiler.build import Binary, Build, Failure, SpecEntry
from tilegauge.compiler.rewrites import LayerSwap, Swap, rewrites_text
from tilegauge.core.digest import digest
from tilegauge.core.units import plural
from tilegauge.ir.program import Program
from tilegauge.ir.reading.dispatch import Dispatch
from tilegauge.targets.layers import LayerFunctions, RoundedWeights, precision_of
from tilegauge.targets.matches import MatchChoices
from tilegauge.targets.space import Choices, Config, Knobs, Space
from tilegauge.targets.stock import with_stock_flags

REWRITTEN = "rewritten"  # the flags of every plan that is not stock
_SEEDS = 8
_LAYER = "layer "  # with a layer's name after it, the name of the choice for that layer alone


class ScheduleChoices(Choices, Protocol):
    dispatch: Dispatch

    def entry(self, config: Any, step: str) -> SpecEntry: ...


@dataclass(frozen=True)
class Plan:
    """Named sets of flags, and a configuration for some rules. The rest is left to IREE.

    A single layer may have a choice too, which counts only where its match's rule has one.
    """

    options: tuple[str, ...]
    choices: tuple[tuple[str, Config], ...] = ()

    @classmethod
    def of(cls, choices: Mapping[str, Config]) -> Plan:
        return cls((REWRITTEN if choices else "default",), tuple(sorted(choices.items(), key=lambda item: item[0])))

    @property
    def layers(self) -> dict[str, Config]:
        """The configurations of single layers, by their names."""
        return {name.removeprefix(_LAYER): config for name, config in self.choices if name.startswith(_LAYER)}

    def with_layers(self, configs: Mapping[str, Config]) -> Plan:
        return Plan.of(dict(self.choices) | {_LAYER + name: config for name, config in configs.items()})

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
        if schedules := len(self.choices) - len(self._forms) - len(self.layers):
            counts.append(plural(schedules, "schedule"))
        if self.layers:
            counts.append(plural(len(self.layers), "single layer"))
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
        self._functions = LayerFunctions(self.rewrites, [choices for choices in rewrites if choices not in usable])
        self.layers = self._functions.layers  # by name, in the order in which they run
        self._builds: dict[Plan, Build] = {}
        self._swaps: dict[tuple[str, Config], Swap] = {}

    @property
    def rules(self) -> dict[str, Choices]:
        return {**self.rewrites, **self.schedules}

    @property
    def products(self) -> list[str]:
        """The names of the layers that multiply two operands, and so have a precision."""
        return [name for name, layer in self.layers.items() if self.rewrites[layer.rewrite].match.rhs]

    def rule_of(self, choice: str) -> str:
        """Returns the name of the rule that a plan's choice is of, which for a single layer is its match's."""
        return self.layers[choice.removeprefix(_LAYER)].rewrite if choice.startswith(_LAYER) else choice

    def layer_configs(self, plan: Plan) -> dict[str, Config]:
        """Returns the configuration of each layer that the plan rewrites."""
        chosen, own = dict(plan.choices), plan.layers
        rewritten = (layer for layer in self.layers.values() if layer.rewrite in chosen)
        return {layer.name: own.get(layer.name, chosen[layer.rewrite]) for layer in rewritten}

    def use_rounded(self, weights: Mapping[tuple[str, str], RoundedWeights], folder: Path) -> None:
        """From now on a layer in a precision has these weights. The folder must last as long as the builds."""
        self._functions.use(weights, folder)
        self._builds = {plan: build for plan, build in self._builds.items() if not build.is_narrow}

    def discover(self, binary: Binary) -> None:
        """Makes a rule of each dispatch that IREE formed in the build, and that is not like an earlier one."""
        for dispatch in binary.dispatches.values():
            if dispatch.step or self._rule_for(dispatch) or not (choices := self._schedules_of(dispatch)):
                continue
            name = re.sub(r"[^A-Za-z0-9_]", "_", f"dispatch_{dispatch.name.partition('_dispatch_')[2]}")[:80]
            self.schedules[f"{name}_{len(self.schedules)}" if name in self.schedules else name] = choices

    def _rule_for(self, dispatch: Dispatch) -> str | None:
        return {choices.dispatch.patterns: name for name, choices in self.schedules.items()}.get(dispatch.patterns)

    def calls(self, binary: Binary, profiled: Mapping[str, float]) -> dict[str, Mapping[str, float]]:
        """Returns how often each rule calls each dispatch, given all the calls of each in a profile."""
        calls: dict[str, Mapping[str, float]] = dict(binary.rewritten)
        for name, dispatch in binary.dispatches.items():
            if not dispatch.is_ours and (rule := self._rule_for(dispatch)):
                calls[rule] = {**calls.get(rule, {}), name: profiled.get(name, 0)}
        return calls

    def not_in_force(self, plan: Plan, binary: Binary) -> list[str]:
        """Returns the plan's rules whose configuration IREE did not apply."""
        rewritten = [name for name, _ in plan.choices if name in self.rewrites]
        return [*(name for name in rewritten if name not in binary.rewritten), *binary.dropped]

    def stock(self) -> list[Plan]:
        return [Plan(options) for options in self._stock]

    def seeds(self) -> list[Plan]:
        """The first has each match's likeliest rewrite, the second its next, and so on."""
        ranked = {name: choices.seeds() for name, choices in self.rewrites.items()}
        places = range(min(_SEEDS, max(map(len, ranked.values()), default=0)))
        return [Plan.of({name: seeds[min(at, len(seeds) - 1)] for name, seeds in ranked.items()}) for at in places]

    def neighbours(self, config: Plan) -> list[Plan]:
        chosen = dict(config.choices)
        moves = [{name: near} for name in chosen for near in self.rules[self.rule_of(name)].neighbours(chosen[name])]
        return [Plan.of(chosen | move) for move in moves]

    def restore(self, knobs: Knobs) -> Plan:
        """Raises KeyError if the plan has a rule that has not been discovered."""
        choices = {name: self.rules[self.rule_of(name)].restore(own) for name, own in knobs["choices"].items()}
        return Plan.of(choices) if choices else Plan(tuple(knobs["options"]))

    def build(self, config: Plan) -> Build:
        if config not in self._builds:
            configs, chosen = self.layer_configs(config), dict(config.choices)
            build = self._build(config, self._functions.swaps(configs, chosen, guards=False))
            if build.rounded_weights:
                guarded = self._build(config, self._functions.swaps(configs, chosen, guards=True))
                build = replace(build, guarded_rewrites=guarded.rewrites)
            self._builds[config] = replace(build, is_narrow=any(map(precision_of, configs.values())))
        return self._builds[config]

    def without_hand_overs(self, plan: Plan) -> Build | None:
        """Returns the plan's build in which each layer rounds its own operands, if it differs from the plan's own."""
        swaps = self._functions.swaps(self.layer_configs(plan), dict(plan.choices), guards=False, hands_over=False)
        build = replace(self._build(plan, swaps), is_narrow=True)
        return None if build.rewrites == self.build(plan).rewrites else build

    def swap_at(self, layer: str, config: Config, name: str) -> Swap:
        """Returns a function of that name which computes one layer, and hands nothing over."""
        return self._functions.swap(self.layers[layer], config, name)

    def build_with(self, plan: Plan, swaps: Mapping[str, Swap]) -> Build:
        """Returns the build of the plan's rules, in which the layers of these names call other functions."""
        return self._build(plan, [LayerSwap(self.layers[name].call, swap) for name, swap in swaps.items()])

    def tracing(self, plan: Plan, arguments: Mapping[str, Sequence[int]]) -> Build:
        """Returns the build of the plan's rules, in which the layers of these names trace some of their arguments."""
        return self._build(plan, [self._functions.tracing(self.layers[name], own) for name, own in arguments.items()])

    def _swap(self, rule: str, config: Config) -> Swap:
        if (rule, config) not in self._swaps:
            self._swaps[rule, config] = self.rewrites[rule].swap(config, rule)
        return self._swaps[rule, config]

    def _build(self, plan: Plan, layers: Sequence[LayerSwap]) -> Build:
        swaps = [self._swap(name, config) for name, config in plan.choices if name in self.rewrites]
        entries = [self.schedules[name].entry(config, name) for name, config in plan.choices if name in self.schedules]
        # A layer that hands its result over in another form leaves that unread, like scratch memory.
        is_serial = any(precision_of(config) for _, config in plan.choices)
        is_serial |= any(swap.has_scratch for swap in (*swaps, *(layer.swap for layer in layers)))
        return Build(
            self._program.source,
            with_stock_flags(self._flags, [*plan.options, *["serial"] * is_serial]),
            tuple(entries),
            self._program.function,
            rewrites=rewrites_text(swaps, self._folds_at_once, layers),
            weights=self._program.weights_file,
            rounded_weights=self._functions.parameter_file(layers),
            triton_kernels=tuple(kernel for swap in swaps for kernel in swap.triton_kernels),
            times_dispatches=self._times_dispatches,
        )


def if_in_force(space: Space, config: Config, compiled: Binary | Failure) -> Binary | Failure:
    """Turns a plan's binary into a failure if IREE left out any of the plan's choices."""
    if not (isinstance(compiled, Binary) and isinstance(space, PlanSpace) and isinstance(config, Plan)):
        return compiled
    idle = space.not_in_force(config, compiled)
    return Failure("compile_failed", f"IREE did not apply {', '.join(idle)}") if idle else compiled
