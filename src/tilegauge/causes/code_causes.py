"""The causes that lie in a kernel's code. Each is weighed by the share of the time that would go without it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from tilegauge.causes.cycles import Chain, longest_chain, throughput_cycles
from tilegauge.causes.evidence import FAST_CYCLE_NS, Context, Finding, counted
from tilegauge.causes.instruction import Instruction
from tilegauge.causes.loop_times import LoopTime
from tilegauge.causes.memory_causes import LoopMemory
from tilegauge.causes.module_code import KernelCode
from tilegauge.core.units import plural
from tilegauge.records.causes import Cause, CauseKind

_LOOP_INSTRUCTIONS = 3  # that any loop needs, to count, compare and branch
_COLD_SHARE = 0.005
_LEAST_ELSEWHERE = 0.1  # of the time, for a cause that lies in other loops than the hottest
_SKID = 2  # instructions may cost this many times their own samples, since others wait for them
_OF_INTEGERS = ("div", "idiv", "sdiv", "udiv")
_MOVES_LANES = re.compile(r"v?p?(ins|extr)|[su]?mov$")
_REARRANGING = ("shuffle", "conversion", "broadcast")
_ELEMENT_BYTES, _WIDEST_GPU_ACCESS_BYTES = 8, 16
_OVERHEADS: dict[str, CauseKind] = {
    "broadcast": "shuffles",
    "shuffle": "shuffles",
    "conversion": "shuffles",
    "gather": "gathers",
    "mask": "masks",
    "division": "divisions",
    "call": "library_calls",
    "integer": "bookkeeping",
    "branch": "bookkeeping",
}
_DOING: dict[CauseKind, str] = {
    "gathers": "gathers or scatters single elements",
    "masks": "masks its lanes",
    "divisions": "waits for the divider",
    "bookkeeping": "computes indices and branches",
}
OVERHEAD_KINDS = frozenset([*_OVERHEADS.values(), "conversions", "spills"])  # their shares add up


def code_causes(code: KernelCode, times: Sequence[LoopTime], context: Context) -> list[Cause]:
    """Adds up each kind over the warm loops, of which `times` has the hottest first."""
    by_kind: dict[CauseKind, dict[LoopTime, Finding]] = defaultdict(dict)
    for time in (time for time in times if time.share > _COLD_SHARE):
        for finding in sorted(_LoopCauses(code, time, context).findings(), key=lambda finding: finding.share):
            earlier = by_kind[finding.kind].get(time)
            by_kind[finding.kind][time] = finding._replace(share=finding.share + (earlier.share if earlier else 0))
    causes: list[Cause] = []
    for kind, findings in by_kind.items():
        share = sum(finding.share for finding in findings.values())
        worst = max(findings, key=lambda time: findings[time].share)
        if share < _LEAST_ELSEWHERE:  # too little to lead the reader away from the hot loop
            if times[0] not in findings:
                continue
            worst, share = times[0], findings[times[0]].share
        subject = "Its hot loop" if worst is times[0] else f"A loop with {worst.share:.0%} of its time"
        if not worst.loop.parent:
            subject = "The code outside its loops"
        elif findings[worst].share < share / 2 or worst.share < share:
            together = sum(time.share for time in findings)
            subject = f"Of {len(findings)} loops that take {together:.0%} of its time together, the worst"
        causes.append({"kind": kind, "message": f"{subject} {findings[worst].evidence}.", "share": share})
    return causes


class _LoopCauses:
    def __init__(self, code: KernelCode, time: LoopTime, context: Context) -> None:
        self._code, self._time, self._context = code, time, context
        self._loop, self._instructions = time.loop, time.loop.instructions
        self._arithmetic = [one for one in self._instructions if one.work == "arithmetic"]
        self._accesses, self._running = time.loop.accesses, time.of_all
        self._throughput = throughput_cycles(self._instructions)

    def findings(self) -> Iterator[Finding]:
        if not self._code.library:
            yield from self._overheads(self._running, floor=0)
            yield from self._narrow_accesses()
            return
        calls = [one for one in self._instructions if one.work == "call"]
        if self._time.of(calls) > self._running / 4:
            # The spills and shuffles around the calls are there for them.
            yield self._overhead_cause("library_calls", calls, self._running - self._time.of(self._arithmetic))
            return
        memory = LoopMemory(self._time, self._context)
        chain, floor = longest_chain(self._loop), memory.least_cycles
        cycles = max(self._throughput, chain.cycles, floor)
        plain = [one for one in self._accesses if self._overhead_of(one) not in ("gathers", "masks", "divisions")]
        waiting = memory.waiting(cycles, plain)
        busy = self._running - waiting
        yield from memory.findings(waiting)
        yield from self._narrow_work(busy, most=1 - floor / cycles)
        if chain.cycles > (unchained := max(self._throughput, floor)):
            yield self._dependence(chain, busy * (1 - unchained / chain.cycles))
        yield from self._overheads(busy * self._throughput / cycles, floor)

    def _work(self) -> tuple[list[Instruction], str]:
        """Returns the instructions that the loop is there for, and a noun for them."""
        divisions = [one for one in self._instructions if one.work == "division" and one.mnemonic not in _OF_INTEGERS]
        if self._arithmetic or divisions or not self._loop.parent:
            return [*self._arithmetic, *divisions], "arithmetic instruction"
        stores = [one for one in self._accesses if one.access and one.access.is_store]
        return (stores, "store") if stores else (self._accesses, "load")

    def _narrow_work(self, busy: float, most: float) -> Iterator[Finding]:
        """Full vectors would divide the whole loop, in the part of it that is there for narrow work."""
        (work, noun), widest = self._work(), self._context.vector_bytes
        narrow = [one for one in work if one.width_bytes < widest]
        if not narrow:
            return
        saved = sum(self._time.running[one] * (1 - one.width_bytes / widest) for one in narrow)
        share, scalars = busy * min(most, saved / self._time.of(work)), [one for one in narrow if one.is_scalar]
        if 2 * len(scalars) >= len(narrow):
            lanes, vectors = widest // scalars[0].width_bytes, len(work) - len(scalars)
            evidence = f"has {counted(scalars, f'scalar {noun}')} and {vectors or 'none'} on vectors"
            yield Finding("scalar", share, f"{evidence}; a vector holds {lanes} such elements")
        else:
            ((width, _),) = Counter(one.width_bytes for one in narrow).most_common(1)
            evidence = f"has {counted(narrow, noun)} on vectors of {width} bytes, where they could have {widest}"
            yield Finding("narrow_vectors", share, evidence)

    def _dependence(self, chain: Chain, share: float) -> Finding:
        links = [one for one in chain.instructions if one.work != "move"] or chain.instructions
        memory = " through memory" if any(one.access and one.access.is_store for one in chain.instructions) else ""
        evidence = (
            f"waits on one chain of dependence{memory}, of {counted(links, 'instruction')} an iteration, which takes "
            f"about {chain.cycles / self._throughput:.1f} times as long as all its work would without waiting"
        )
        return Finding("dependence", share, evidence)

    @cached_property
    def _lookups(self) -> list[Instruction]:
        """The accesses to single elements at places that data decides, in a loop that otherwise moves vectors."""
        if not self._code.library or all(one.is_scalar for one in self._accesses):
            return []
        return [one for one in self._loop.lookups if one.access and one.access.size_bytes <= _ELEMENT_BYTES]

    @cached_property
    def _gathers(self) -> set[Instruction]:
        """The instructions that bring single elements into vectors, or take them out."""
        gathers = {one for one in self._instructions if one.work == "gather"}
        if self._loop.parent and any(not one.is_scalar for one in self._arithmetic):
            scalars = [one for one in self._accesses if one.is_scalar and one.work == "move"]
            gathers.update(one for one in scalars if self._loop.strides[one] is None)
        if self._lookups[1:]:  # each element's index, mask and place in a vector take instructions of their own
            for_lanes = [one for one in self._instructions if one.work in ("shuffle", "mask", "branch")]
            return gathers.union(self._lookups, for_lanes)
        lanes = [one for one in self._instructions if one.work == "shuffle" and _MOVES_LANES.match(one.mnemonic)]
        return gathers.union(lanes) if 4 * len(gathers) > len(lanes) else gathers

    def _overhead_of(self, one: Instruction) -> CauseKind | None:
        """Returns the kind of cause that an instruction is a part of, unless it is of the useful work."""
        if one in self._gathers:
            return "gathers"
        if one.work in ("move", "mask", "broadcast") and one.access and one.access.on_stack:
            return "spills"
        if one.work == "broadcast" and one.access:
            return None  # it costs what a plain load does
        if one.work in ("integer", "branch") and not self._code.library:
            return None  # a GPU's driver rewrites PTX, and AMD's scalar unit works beside the lanes
        return _OVERHEADS.get(one.work)

    def _overheads(self, share: float, floor: float) -> Iterator[Finding]:
        """Shares out what a loop would save if it had only its useful instructions, by the time of the others."""
        by_kind: dict[CauseKind | None, list[Instruction]] = defaultdict(list)
        for one in self._instructions:
            by_kind[self._overhead_of(one)].append(one)
        useful = [*by_kind.pop(None, []), *by_kind["bookkeeping"][-_LOOP_INSTRUCTIONS:]]
        del by_kind["bookkeeping"][-_LOOP_INSTRUCTIONS:]
        # An access that also converts or shuffles would remain, as a plain one.
        folded = [one for one in self._accesses if self._overhead_of(one) not in (None, "gathers")]
        useful += [replace(one, work="move") for one in folded]
        whole = sum(map(self._time.of, by_kind.values()))
        saved = min(share * (1 - max(throughput_cycles(useful), floor) / self._throughput), _SKID * whole)
        if iteration_ns := self._context.iteration_ns(self._time):  # a wide core may hide them beside the arithmetic
            arithmetic_ns = throughput_cycles(self._arithmetic) * FAST_CYCLE_NS
            saved = min(saved, self._running * (1 - arithmetic_ns / iteration_ns))
        for kind, own in by_kind.items():
            if kind and own and saved > 0:
                yield self._overhead_cause(kind, own, saved * self._time.of(own) / whole)

    def _overhead_cause(self, kind: CauseKind, own: Sequence[Instruction], share: float) -> Finding:
        arithmetic = plural(len(self._arithmetic), "arithmetic instruction")
        beside = f"beside {arithmetic}" if self._arithmetic else "and no other arithmetic"
        match kind:
            case "spills":
                stack = [one.access for one in self._instructions if one.access and one.access.on_stack]
                stores = sum(access.is_store for access in stack)
                counts = f"{plural(stores, 'store')} to the stack and {plural(len(stack) - stores, 'load')} from it"
                return Finding(kind, share, f"spills registers: {counts}, {beside}")
            case "shuffles":
                parts = {work: [one for one in own if one.work == work] for work in _REARRANGING}
                listed = ", ".join(counted(part, work) for work, part in parts.items() if part)
                is_converting = self._time.of(parts["conversion"]) > self._time.of(own) / 2
                return Finding("conversions" if is_converting else kind, share, f"has {listed}, {beside}")
            case "gathers" if self._lookups[1:]:
                lookups = counted(self._lookups, "single element")
                return Finding(kind, share, f"gathers or scatters {lookups}, which takes {len(own):,} instructions")
            case "library_calls":
                return Finding(kind, share, self._calls_evidence(own))
        return Finding(kind, share, f"{_DOING[kind]}: {counted(own, 'instruction')}, {beside}")

    def _calls_evidence(self, calls: Sequence[Instruction]) -> str:
        names = dict.fromkeys(self._code.callee_name(call.target or 0) for call in calls)
        callee = ", ".join(filter(None, names)) or "scalar functions of libm or of the compiler's runtime"
        evidence = f"makes {plural(len(calls), 'call')} to {callee}"
        if self._context.is_sampled:
            evidence += f", where {self._time.of(calls):.0%} of the samples fell"
        return evidence

    def _narrow_accesses(self) -> Iterator[Finding]:
        """A GPU's threads are its lanes, so only the width of their accesses to global memory can fall short."""
        widest = _WIDEST_GPU_ACCESS_BYTES
        if narrow := [one for one in self._accesses if one.width_bytes <= 4]:
            share = sum(self._time.running[one] * (1 - one.width_bytes / widest) for one in narrow)
            evidence = f"has {counted(narrow, 'global load or store')} of 4 bytes or fewer, where one can move {widest}"
            yield Finding("scalar", share, evidence)
