"""Takes a file's scenario for that of a whole model, which has a pace, bounds and cases of its own."""

from dataclasses import replace

from tilegauge.core.pace import MODEL
from tilegauge.frontends.scenario import Scenario
from tilegauge.frontends.untuned_sizes import with_untuned_sizes
from tilegauge.ir.ops import Op


def is_one_kernel(scenario: Scenario) -> bool:
    """A file that holds one contraction of its arguments has nothing to gain from the work on a whole model."""
    program = scenario.program
    return bool(program.kernels == 1 and program.loops and len(program.arguments) > 1 and not scenario.parameters)


def as_model(scenario: Scenario) -> Scenario:
    tolerance, cases = replace(scenario.tolerance, has_model_bound=True), list(scenario.cases())
    if expected := cases[0].expected:
        cases = [replace(cases[0], expected=tuple(tolerance.around(one.values) for one in expected))]
    return replace(scenario, cases=cases.copy, tolerance=tolerance, pace=MODEL)


def at_any_sizes(scenario: Scenario, linalg: Op) -> Scenario:
    """Adds cases of other sizes than the timed ones, if some are open. That changes `linalg`.

    What is fed back while it is timed must keep its size, since each case is timed at its own.
    """
    if not scenario.open_axes:
        return scenario
    growing = {axis.argument for axis in scenario.open_axes}
    untimed = tuple(pair for pair in scenario.fed_back if pair[1] in growing)
    timed = tuple(pair for pair in scenario.fed_back if pair not in untimed)
    return with_untuned_sizes(replace(scenario, fed_back=timed, untimed_fed_back=untimed), linalg)
