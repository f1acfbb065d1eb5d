"""Finds the configuration that a result names."""

import re
from contextlib import suppress
from itertools import islice

from tilegauge.compiler.build import Binary
from tilegauge.core.errors import TilegaugeError
from tilegauge.targets.plans import REWRITTEN, Plan, PlanSpace
from tilegauge.targets.space import Config, Space, named, walk
from tilegauge.tuning.session import Session

_MOST_WALKED = 1000  # plans, as `bench --configs` lists them


def config_named(session: Session, space: Space, text: str, problem: str) -> Config:
    """Raises TilegaugeError unless the problem has a configuration that is printed as `text`."""
    text = " ".join(text.split())
    config = next((config for config in space.stock() if str(config) == text), None)
    if not config and isinstance(space, PlanSpace):
        config = _plan_named(session, space, text) or _plan_named(session, _with_schedules(session, space), text)
    if not (config := config or named(space, text)):
        layouts = {config.layout: repr(str(config)) for config in reversed([*space.stock(), *space.seeds()])}
        raise TilegaugeError(f"{problem} has no configuration {text!r}; it has {', '.join(reversed(layouts.values()))}")
    try:
        space.build(config)
    except (ArithmeticError, AssertionError, LookupError, ValueError):
        raise TilegaugeError(f"the sizes of {text!r} do not suit {problem}, or this target") from None
    return config


def _plan_named(session: Session, space: PlanSpace, text: str) -> Config | None:
    """The name of a plan with several choices is a hash. The configuration of one rule goes to each that takes it."""
    for record in session.store.named(text):
        with suppress(KeyError, TypeError):
            return space.restore(record["knobs"])
    if "#" in text:
        return next((plan for plan in islice(walk(space), _MOST_WALKED) if str(plan) == text), None)
    own = re.sub(rf"^{REWRITTEN} \(.*?\) ", "", text)
    choices = {name: config for name, rule in space.rules.items() if (config := named(rule, own))}
    return Plan.of(choices) if choices else None


def _with_schedules(session: Session, space: PlanSpace) -> PlanSpace:
    """Only a build tells which dispatches IREE forms."""
    builds = [space.build(plan) for plan in (*space.seeds()[:1], space.stock()[0])]
    compiled = session.compile_all(builds)
    for binary in map(compiled.get, builds):
        if isinstance(binary, Binary):
            space.discover(binary)
    return space
