"""The causes that lie in a kernel's code. Each is weighed by the share of the time that would go without it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from statistics import median_low

from tilegauge.causes.cycles import Chain, longest_chain, own_cycles, streamed_bytes, throughput_cycles
from tilegauge.causes.instruction import Instruction
from tilegauge.causes.loop_times import LoopTime
from tilegauge.causes.loops import LARGEST_KNOWN
from tilegauge.causes.module_code import KernelCode
from tilegauge.core.units import format_bytes, plural
from tilegauge.records.causes import Cause, CauseKind

_LOOP_INSTRUCTIONS = 3  # that any loop needs, to count, compare and branch
_COLD_SHARE = 0.02
_SKID = 2  # instructions may cost this many times their own samples, since others wait for them
_FAST_CYCLE_NS = 0.22
_SLOW_CYCLE_NS = 0.6  # with room for a core that does half as much in a cycle as the estimate's
# What one core can load and store in a cycle: of data that it uses again, in the caches, and beyond them.
_REUSED_BYTES_PER_CYCLE, _NEAR_BYTES_PER_CYCLE, _FAR_BYTES_PER_CYCLE = 64, 24, 12
_SLOWEST_BYTES_PER_CYCLE = 2  # of a stream from memory, with all cores at it
_SHORT_PIECE_BYTES, _MANY_ROWS = 512, 7
_NEAR_CACHE_BYTES = 16 << 20
_FAR_FROM_ROOF_PERCENT = 33
_OF_INTEGERS = ("div", "idiv", "sdiv", "udiv")
_MOVES_LANES = re.compile(r"v?p?(ins|extr)|[su]?mov$")
_REARRANGING = ("shuffle", "conversion", "broadcast")
_WIDEST_GPU_ACCESS_BYTES = 16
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


@dataclass(frozen=True)
class Context:
    """What is known of a kernel beside its code."""

    vector_bytes: int  # of the widest vectors that it could use
    is_sampled: bool = False
    workgroups: int = 0
    data_bytes: int = 0  # no fewer than those of its operands
    workgroup_ns: float | None = None  # of one workgroup, where that was measured on a calm host
    roof_percent: float | None = None


def code_causes(code: KernelCode, times: Sequence[LoopTime], context: Context) -> list[Cause]:
    """Adds up each kind over the warm loops. Its message is of the loop in which it weighs most."""
    by_kind: dict[CauseKind, list[Cause]] = defaultdict(list)
    for time in (time for time in times if time.share > _COLD_SHARE):
        for cause in _LoopCauses(code, time, context, _subject(time, time is times[0])).causes():
            by_kind[cause["kind"]].append(cause)
    return [
        max(own, key=lambda cause: cause["share"]) | {"share": sum(cause["share"] for cause in own)}
        for own in by_kind.values()
    ]


def _subject(time: LoopTime, is_hottest: bool) -> str:
    """Names a loop at the start of a sentence."""
    if not time.loop.parent:
        return "The code outside its loops"
    return "Its hot loop" if is_hottest else f"A loop with {time.share:.0%} of its time"


def _mnemonics(instructions: Iterable[Instruction]) -> str:
    """Names the commonest two."""
    return ", ".join(name for name, _ in Counter(one.mnemonic for one in instructions).most_common(2))


def _counted(instructions: Sequence[Instruction], noun: str) -> str:
    return f"{plural(len(instructions), noun)} ({_mnemonics(instructions)})"


class _LoopCauses:
    def __init__(self, code: KernelCode, time: LoopTime, context: Context, subject: str) -> None:
        self._code, self._time, self._context, self._subject = code, time, context, subject
        self._loop, self._instructions = time.loop, time.loop.instructions
        self._arithmetic = [one for one in self._instructions if one.work == "arithmetic"]
        self._accesses = [one for one in self._instructions if one.access and not one.access.on_stack]
        self._running = time.share - time.in_faults
        self._throughput = throughput_cycles(self._instructions)

    def causes(self) -> Iterator[Cause]:
        if not self._code.library:
            yield from self._overheads(self._running, floor=0)
            yield from self._narrow_accesses()
            return
        calls = [one for one in self._instructions if one.work == "call"]
        if self._time.of(calls) > self._running / 4:
            # The spills and shuffles around the calls are there for them.
            yield self._overhead_cause("library_calls", calls, self._running - self._time.of(self._arithmetic))
            return
        chain, floor = longest_chain(self._loop), streamed_bytes(self._loop) / self._bytes_per_cycle()
        cycles = max(self._throughput, chain.cycles, floor)
        waiting = self._waiting(cycles)
        busy = self._running - waiting
        yield from self._memory(waiting)
        yield from self._narrow_work(busy, most=1 - floor / cycles)
        if chain.cycles > (unchained := max(self._throughput, floor)):
            yield self._dependence(chain, busy * (1 - unchained / chain.cycles))
        yield from self._overheads(busy * self._throughput / cycles, floor)

    def _cause(self, kind: CauseKind, share: float, evidence: str) -> Cause:
        return {"kind": kind, "message": f"{self._subject} {evidence}.", "share": share}

    def _bytes_per_cycle(self) -> int:
        context = self._context
        moved_bytes = streamed_bytes(self._loop) * self._loop.iterations() * context.workgroups
        if moved_bytes > 2 * context.data_bytes > 0:
            return _REUSED_BYTES_PER_CYCLE
        return _FAR_BYTES_PER_CYCLE if moved_bytes > _NEAR_CACHE_BYTES else _NEAR_BYTES_PER_CYCLE

    def _work(self) -> tuple[list[Instruction], str]:
        """Returns the instructions that the loop is there for, and a noun for them."""
        divisions = [one for one in self._instructions if one.work == "division" and one.mnemonic not in _OF_INTEGERS]
        if self._arithmetic or divisions or not self._loop.parent:
            return [*self._arithmetic, *divisions], "arithmetic instruction"
        stores = [one for one in self._accesses if one.access and one.access.is_store]
        return (stores, "store") if stores else (self._accesses, "load")

    def _narrow_work(self, busy: float, most: float) -> Iterator[Cause]:
        """Full vectors would divide the whole loop, in the part of it that is there for narrow work."""
        (work, noun), widest = self._work(), self._context.vector_bytes
        narrow = [one for one in work if one.width_bytes < widest]
        if not narrow:
            return
        saved = sum(self._time.running[one] * (1 - one.width_bytes / widest) for one in narrow)
        share, scalars = busy * min(most, saved / self._time.of(work)), [one for one in narrow if one.is_scalar]
        if 2 * len(scalars) >= len(narrow):
            lanes, vectors = widest // scalars[0].width_bytes, len(work) - len(scalars)
            evidence = f"has {_counted(scalars, f'scalar {noun}')} and {vectors or 'none'} on vectors"
            yield self._cause("scalar", share, f"{evidence}, which would take {lanes} elements at once")
        else:
            ((width, _),) = Counter(one.width_bytes for one in narrow).most_common(1)
            evidence = f"has {_counted(narrow, noun)} on vectors of {width} bytes, where they could have {widest}"
            yield self._cause("narrow_vectors", share, evidence)

    def _dependence(self, chain: Chain, share: float) -> Cause:
        links = [one for one in chain.instructions if one.work != "move"] or chain.instructions
        memory = " through memory" if any(one.access and one.access.is_store for one in chain.instructions) else ""
        evidence = (
            f"waits on one chain of dependence{memory}, of {_counted(links, 'instruction')} an iteration, which takes "
            f"about {chain.cycles / self._throughput:.1f} times as long as all its work would without waiting"
        )
        return self._cause("dependence", share, evidence)

    @cached_property
    def _gathers(self) -> set[Instruction]:
        """The instructions that bring single elements into vectors, or take them out."""
        gathers = {one for one in self._instructions if one.work == "gather"}
        if self._loop.parent and any(not one.is_scalar for one in self._arithmetic):
            gathers |= {one for one in self._accesses if one.is_scalar and self._loop.strides[one] is None}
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

    def _overheads(self, share: float, floor: float) -> Iterator[Cause]:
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
        if iteration_ns := self._iteration_ns():  # a wide core may hide them beside the arithmetic
            arithmetic_ns = throughput_cycles(self._arithmetic) * _FAST_CYCLE_NS
            saved = min(saved, self._running * (1 - arithmetic_ns / iteration_ns))
        for kind, own in by_kind.items():
            if kind and own and saved > 0:
                yield self._overhead_cause(kind, own, saved * self._time.of(own) / whole)

    def _overhead_cause(self, kind: CauseKind, own: Sequence[Instruction], share: float) -> Cause:
        arithmetic = plural(len(self._arithmetic), "arithmetic instruction")
        beside = f"beside {arithmetic}" if self._arithmetic else "and no other arithmetic"
        match kind:
            case "spills":
                stack = [one.access for one in self._instructions if one.access and one.access.on_stack]
                stores = sum(access.is_store for access in stack)
                counts = f"{plural(stores, 'store')} to the stack and {plural(len(stack) - stores, 'load')} from it"
                return self._cause(kind, share, f"spills registers: {counts}, {beside}")
            case "shuffles":
                parts = {work: [one for one in own if one.work == work] for work in _REARRANGING}
                listed = ", ".join(_counted(part, work) for work, part in parts.items() if part)
                is_converting = self._time.of(parts["conversion"]) > self._time.of(own) / 2
                return self._cause("conversions" if is_converting else kind, share, f"has {listed}, {beside}")
            case "library_calls":
                return self._cause(kind, share, self._calls_evidence(own))
        return self._cause(kind, share, f"{_DOING[kind]}: {_counted(own, 'instruction')}, {beside}")

    def _calls_evidence(self, calls: Sequence[Instruction]) -> str:
        names = dict.fromkeys(self._code.callee_name(call.target or 0) for call in calls)
        callee = ", ".join(filter(None, names)) or "scalar functions of libm or of the compiler's runtime"
        evidence = f"makes {plural(len(calls), 'call')} to {callee}"
        return (
            f"{evidence}, where {self._time.of(calls):.0%} of the samples fell"
            if self._context.is_sampled
            else evidence
        )

    def _iteration_ns(self) -> float | None:
        iterations, workgroup_ns = self._loop.iterations(), self._context.workgroup_ns
        return self._running * workgroup_ns / iterations if iterations and workgroup_ns else None

    @cached_property
    def _jumps(self) -> dict[Instruction, int | None]:
        """The accesses that prefetching hardly helps, with the bytes from one piece of memory to the next, if fixed.

        They pass over more than they use, or take short pieces of many rows.
        """
        loop = self._loop
        jumps: dict[Instruction, int | None] = {}
        by_stride: dict[int | None, list[Instruction]] = defaultdict(list)
        for one in self._accesses:
            by_stride[loop.strides[one]].append(one)
        for stride, own in by_stride.items():
            if stride is None:
                jumps |= dict.fromkeys(own)
                continue
            sizes = {loop.addresses[one]: one.access.size_bytes for one in own if one.access}
            gaps = [after - start for start, after in pairwise(sorted(sizes)) if after - start > sizes[start]]
            gaps = [gap for gap in gaps if gap < LARGEST_KNOWN]
            is_short = bool(loop.trips and 0 < abs(stride) * loop.trips <= _SHORT_PIECE_BYTES)
            if abs(stride) > 2 * sum(sizes.values()) or (is_short and len(gaps) >= _MANY_ROWS):
                jumps |= dict.fromkeys(own, median_low(gaps or [abs(stride)]))
        return jumps

    @property
    def _is_jumping(self) -> bool:
        return self._time.of(self._jumps) > self._time.of(self._accesses) / 2

    def _waiting(self, cycles: float) -> float:
        """Returns the share of the kernel's time in which the loop waits for memory.

        Two things show it: accesses with more samples than their due, and iterations longer than a slow core needs.
        """
        plain = [one for one in self._accesses if self._overhead_of(one) not in ("gathers", "masks", "divisions")]
        if not (plain and self._context.is_sampled and self._loop.parent):
            return 0
        most = self._time.of(plain)
        if not self._is_jumping:
            slowest_cycles = max(cycles, streamed_bytes(self._loop) / _SLOWEST_BYTES_PER_CYCLE)
            most = min(most, self._running * (1 - cycles / slowest_cycles))
        may_stream = not self._is_jumping and self._bytes_per_cycle() < _REUSED_BYTES_PER_CYCLE
        suspects = [one for one in plain if may_stream or one in self._jumps]
        due = sum(map(own_cycles, suspects)) / sum(map(own_cycles, self._instructions))
        waiting = self._time.of(suspects) - due * self._running
        if iteration_ns := self._iteration_ns():
            on_slow_core, on_fast_core = (1 - cycles * each / iteration_ns for each in (_SLOW_CYCLE_NS, _FAST_CYCLE_NS))
            waiting = max(self._running * on_slow_core, min(waiting, self._running * on_fast_core))
        return max(0, min(most, waiting))

    def _memory(self, waiting: float) -> Iterator[Cause]:
        """Waiting for bytes that are read once and in order is no cause: that is the memory's roof."""
        time, roof_percent = self._time, self._context.roof_percent
        if time.in_faults:
            evidence = f"touches new pages of memory: {time.in_faults:.0%} of the samples fell in page faults"
            yield self._cause("memory", time.in_faults, evidence)
        if waiting and self._is_jumping:
            jump_bytes = self._jumps[max(self._jumps, key=time.running.__getitem__)]
            places = f"{format_bytes(jump_bytes)} apart" if jump_bytes else "that lie at no fixed distance"
            evidence = (
                f"waits for memory: {time.of(self._jumps):.0%} of the samples fell on "
                f"{_counted(list(self._jumps), 'instruction')} with addresses {places}"
            )
            yield self._cause("memory", waiting, evidence)
        elif waiting and roof_percent is not None and roof_percent < _FAR_FROM_ROOF_PERCENT:
            evidence = (
                f"waits for memory: {time.of(self._accesses):.0%} of the samples fell on its loads and stores, though "
                f"the kernel is at only {roof_percent:.0f}% of the roof that holds if each operand is moved once"
            )
            yield self._cause("memory", waiting, evidence)

    def _narrow_accesses(self) -> Iterator[Cause]:
        """A GPU's threads are its lanes, so only the width of their accesses to global memory can fall short."""
        widest = _WIDEST_GPU_ACCESS_BYTES
        if narrow := [one for one in self._accesses if one.width_bytes <= 4]:
            share = sum(self._time.running[one] * (1 - one.width_bytes / widest) for one in narrow)
            evidence = (
                f"has {_counted(narrow, 'global load or store')} of 4 bytes or fewer, where one can move {widest}"
            )
            yield self._cause("scalar", share, evidence)
