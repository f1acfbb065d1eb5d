"""Checks a profiled model's answers, and times it beside its framework."""

from functools import partial

from tilegauge.api.experiments import beside_peer
from tilegauge.api.profiling.subject import Subject
from tilegauge.compiler.build import REPEAT_FLAG, Binary, Build, Failure, repeats_dispatches
from tilegauge.core.cases import Array, Case, Peer
from tilegauge.core.settings import Settings
from tilegauge.measure.answers import DEFAULT_BUILD, PLAIN_BUILD, Check
from tilegauge.measure.calls import Checker
from tilegauge.measure.layers import LayerCheck
from tilegauge.measure.peers import peer_of
from tilegauge.measure.rows import add_peer, error_fields
from tilegauge.records.schema import ProfileRow
from tilegauge.runtime import hostlock
from tilegauge.runtime.backend import Callee
from tilegauge.tuning.session import open_session


def add_verdict(row: ProfileRow, subject: Subject) -> Peer | None:
    """Holds the module to every reference that there is. Returns the framework, if that was timed beside it."""
    settings, runner, scenario = subject.settings, subject.runner, subject.scenario
    checker, peer = Checker(scenario, settings.timeout_s, has_worker=not runner.runtime.tools), None
    subject.report("checking", 0.7)
    checker.ask_framework(runner)
    if scenario.framework and checker.answers.peer_reason:
        row |= {"peer": scenario.framework.label, "peer_reason": checker.answers.peer_reason}
    elif scenario.framework and settings.peer:
        subject.report("timing the framework", 0.75)
        peer = peer_of(scenario, runner) or scenario.framework
        cases = scenario.timed(checker.cases)
        ours, theirs = beside_peer(runner, subject.callee, scenario.callee(peer), cases, settings.timeout_s)
        add_peer(row, ours, theirs)
    runner.keep_only([peer] if peer else [], owner="model")  # timing has changed the module's state and inputs
    check = _checked(subject, checker)
    if repeats_dispatches(settings.compile_flags):
        check = Check("unverified", f"{REPEAT_FLAG} changes the answer of a right model")
    elif checker.sources:
        row["checked_against"] = checker.sources
    row |= {"status": check.status, "reason": check.reason}
    if check.layer:
        row["first_wrong_node"] = check.layer
    if check.deviation:
        row |= {**error_fields(check.deviation)}
    return peer if "peer_median_ns" in row else None


def _checked(subject: Subject, checker: Checker) -> Check:
    settings, runner, build = subject.settings, subject.runner, subject.module.build
    if not checker.sources and subject.module.reference:
        _ask_reference_build(subject, subject.module.reference, checker)
    if not checker.answers.by_source:
        checker.keep_timed_cases()  # the others would have no answer
    with hostlock.busy():
        check = checker.check(checker.run(runner, subject.callee, settings.timeout_s))
    if not (build and checker.answers.by_source) or check.status == "wrong":
        return check

    def outputs(callee: Callee, case: Case) -> list[Array]:
        with hostlock.busy():
            return runner.outputs(callee, case, settings.timeout_s)

    compiled = partial(_compile, settings)
    return LayerCheck(subject.scenario, checker.answers, settings).refined(check, build, compiled, outputs)


def _compile(settings: Settings, build: Build) -> Binary | Failure:
    with open_session(settings, runs=False) as session:
        return session.compile(build)


def _ask_reference_build(subject: Subject, reference: Build, checker: Checker) -> None:
    """Takes that build's outputs as answers, unless it fails, or has the very code that is being checked."""
    binary, own = _compile(subject.settings, reference), subject.module.binary
    if isinstance(binary, Failure) or (own and own.fingerprint == binary.fingerprint):
        return
    source = PLAIN_BUILD if subject.settings.compile_flags else DEFAULT_BUILD
    checker.ask_build(source, subject.runner, subject.scenario.callee(binary))
