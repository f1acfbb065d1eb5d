"""Takes one problem's builds as far as a verdict on their answers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Protocol

from tilegauge.compiler.build import Binary, Build, Failure
from tilegauge.compiler.repeats import REPEAT_FLAG, repeats_dispatches
from tilegauge.core.cases import Array, Case
from tilegauge.core.digest import digest
from tilegauge.core.settings import Settings
from tilegauge.frontends.scenario import Scenario
from tilegauge.measure.reference import cpu_threads
from tilegauge.measure.reproducer import write_reproducer
from tilegauge.measure.timing import StopCriterion, Timing, alternate
from tilegauge.measure.verify import describe_mismatch
from tilegauge.records.result import Status
from tilegauge.runtime import hostlock
from tilegauge.runtime.client import WorkerLost
from tilegauge.runtime.device import Device


@dataclass(frozen=True)
class Verdict:
    status: Status
    reason: str = ""
    binary: Binary | None = None  # only where it may be timed
    call_ns: int = 0
    reproducer: Path | None = None


class Verifier(Protocol):
    """An Evaluator, here or on a cluster's worker."""

    def judge(
        self, build: Build, compiled: Binary | Failure, timeout_s: float, is_default: bool = False
    ) -> Verdict: ...

    def timing(self, verdict: Verdict) -> Timing: ...

    def peer_timing(self) -> Timing | None: ...

    def race(
        self, timings: Sequence[Timing], rule: StopCriterion, timeout_s: float, with_reference: bool = False
    ) -> None: ...

    def release_all_but(self, verdicts: Sequence[Verdict]) -> None: ...


class LocalVerifier:
    def __init__(self, scenario: Scenario, device: Device, settings: Settings) -> None:
        self._scenario, self._device, self._settings = scenario, device, settings
        device.keep_only([])

    @property
    def device(self) -> Device:
        return self._device

    @cached_property
    def cases(self) -> list[Case]:
        with hostlock.busy():
            return list(self._scenario.cases())

    def judge(self, build: Build, compiled: Binary | Failure, timeout_s: float, is_default: bool = False) -> Verdict:
        """Runs the very binary that will be timed. Where no answer is given, the default build's becomes it."""
        if isinstance(compiled, Failure):
            return Verdict(compiled.status, compiled.reason)
        verdict = Verdict("ok", binary=compiled)
        for position, case in enumerate(self.cases):
            try:
                with hostlock.busy():
                    outputs, call_ns = self._device.call(compiled, case, timeout_s)
                    if self._device.is_gpu and len(self.cases) == 1:
                        _, call_ns = self._device.call(compiled, case, timeout_s)  # the first compiled its shaders
            except WorkerLost as lost:
                crashed = lost.failure.status == "crashed"
                return Verdict(
                    lost.failure.status,
                    str(lost),
                    reproducer=self._keep(build, case, [], str(lost)) if crashed else None,
                )
            verdict = replace(verdict, call_ns=call_ns)
            if repeats_dispatches(build.flags):
                return replace(
                    verdict, status="unverified", reason=f"{REPEAT_FLAG} changes the answer of a right kernel"
                )
            if case.expected is None:
                reason = "no --expected-output, and the default build gave no answer"
                if is_default and self._scenario.expect:
                    self.cases[position] = replace(case, expected=tuple(map(self._scenario.expect, outputs)))
                    reason = "no --expected-output; other builds are checked against this one"
                verdict = replace(verdict, status="unverified", reason=reason)
            elif mismatch := describe_mismatch(outputs, case.expected):
                self._device.close()  # it may have written over the inputs too
                reason = f"on {case.name}, {mismatch}"
                return Verdict("wrong", reason, reproducer=self._keep(build, case, outputs, reason))
        return verdict

    def _keep(self, build: Build, case: Case, outputs: Sequence[Array], reason: str) -> Path:
        folder = self._settings.cache / "reproducers" / digest(self._scenario.identity, repr(build))[:12]
        write_reproducer(folder, build, case, outputs, reason, self._settings)
        return folder

    def timing(self, verdict: Verdict) -> Timing:
        assert verdict.binary
        return Timing(verdict.binary, self.cases[-1], verdict.call_ns)

    def race(
        self, timings: Sequence[Timing], rule: StopCriterion, timeout_s: float, with_reference: bool = False
    ) -> None:
        threads = cpu_threads(self._settings) if with_reference and not self._device.is_remote else 0
        alternate(self._device, timings, rule, timeout_s, threads)

    @cached_property
    def _peer(self) -> Timing | None:
        if not (self._settings.peer and self._scenario.peer):
            return None
        with hostlock.busy():
            peer = self._scenario.peer()
            try:
                outputs, call_ns = self._device.call(peer, peer.case, self._settings.timeout_s)
            except WorkerLost as lost:
                return Timing(peer, peer.case, 0, failure=lost.failure)
        mismatch = describe_mismatch(outputs, peer.case.expected or ())
        return Timing(peer, peer.case, call_ns, failure=Failure("wrong", mismatch) if mismatch else None)

    def peer_timing(self) -> Timing | None:
        """None unless a peer was asked for. It is held to the same check as we are."""
        return self._peer and replace(self._peer, blocks=[])

    def release_all_but(self, verdicts: Sequence[Verdict]) -> None:
        peer = [self._peer.subject, self._peer.case] if self._peer else []
        self._device.keep_only([*self.cases, *peer, *(verdict.binary for verdict in verdicts if verdict.binary)])
