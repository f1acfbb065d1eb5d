"""What every step of a profile works on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilegauge.api.model_file import CompiledModel
from tilegauge.core.cases import Case
from tilegauge.core.settings import Settings
from tilegauge.frontends.scenario import Scenario
from tilegauge.runtime.backend import Callee
from tilegauge.runtime.runner import Runner


@dataclass(frozen=True)
class Subject:
    """A compiled model, the calls to make on it, and the runner that makes them."""

    settings: Settings
    runner: Runner
    module: CompiledModel
    scenario: Scenario
    callee: Callee
    cases: Sequence[Case]  # those that are timed
    report: Callable[[str, float], None]  # takes an activity, and the share of the profile that is done
