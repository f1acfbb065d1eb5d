"""How far memory holds a loop back: by its bandwidth, by accesses that jump, and by page faults."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from statistics import median_low

from tilegauge.causes.cycles import own_cycles, streamed_bytes
from tilegauge.causes.evidence import FAST_CYCLE_NS, SLOW_CYCLE_NS, Context, Finding, counted
from tilegauge.causes.instruction import Instruction
from tilegauge.causes.loop_times import LoopTime
from tilegauge.causes.loops import LARGEST_KNOWN
from tilegauge.core.units import format_bytes

# What one core can load and store in a cycle: of data that it uses again, in the caches, and beyond them.
_REUSED_BYTES_PER_CYCLE, _NEAR_BYTES_PER_CYCLE, _FAR_BYTES_PER_CYCLE = 64, 24, 12
_SLOWEST_BYTES_PER_CYCLE = 2  # of a stream from memory, with all cores at it
_SHORT_PIECE_BYTES, _MANY_ROWS = 512, 7
_NEAR_CACHE_BYTES = 16 << 20
_FAR_FROM_ROOF_PERCENT = 33


class LoopMemory:
    def __init__(self, time: LoopTime, context: Context) -> None:
        self._time, self._context, self._loop, self._running = time, context, time.loop, time.of_all
        self._instructions, self._accesses = time.loop.instructions, time.loop.accesses

    @property
    def least_cycles(self) -> float:
        """The cycles in which an iteration's bytes can be moved at all."""
        return streamed_bytes(self._loop) / self._bytes_per_cycle()

    def _bytes_per_cycle(self) -> int:
        context = self._context
        moved_bytes = streamed_bytes(self._loop) * self._loop.iterations() * context.workgroups
        if moved_bytes > 2 * context.data_bytes > 0:
            return _REUSED_BYTES_PER_CYCLE
        return _FAR_BYTES_PER_CYCLE if moved_bytes > _NEAR_CACHE_BYTES else _NEAR_BYTES_PER_CYCLE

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
            starts = sorted(sizes.keys() - {address + size for address, size in sizes.items()})
            gaps = [after - start for start, after in pairwise(starts) if after - start < LARGEST_KNOWN]
            is_short = bool(loop.trips and 0 < abs(stride) * loop.trips <= _SHORT_PIECE_BYTES)
            if abs(stride) > 2 * sum(sizes.values()) or (is_short and len(gaps) >= _MANY_ROWS):
                jumps |= dict.fromkeys(own, median_low(gaps or [abs(stride)]))
        return jumps

    @property
    def _is_jumping(self) -> bool:
        return self._time.of(self._jumps) > self._time.of(self._accesses) / 2

    def waiting(self, cycles: float, plain: Sequence[Instruction]) -> float:
        """Returns the share of the kernel's time in which the loop waits for memory.

        Two things show it: accesses with more samples than their due, and iterations longer than a slow core needs.
        `cycles` are those of an iteration that never waits, and `plain` the accesses that are slow for no other reason.
        """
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
        if iteration_ns := self._context.iteration_ns(self._time):
            on_slow_core, on_fast_core = (1 - cycles * each / iteration_ns for each in (SLOW_CYCLE_NS, FAST_CYCLE_NS))
            waiting = max(self._running * on_slow_core, min(waiting, self._running * on_fast_core))
        return max(0, min(most, waiting))

    def findings(self, waiting: float) -> Iterator[Finding]:
        """Waiting for bytes that are read once and in order is no cause: that is the memory's roof."""
        time, roof_percent = self._time, self._context.roof_percent
        if time.in_faults:
            evidence = f"touches new pages of memory: {time.in_faults:.0%} of the samples fell in page faults"
            yield Finding("memory", time.in_faults, evidence)
        if waiting and self._is_jumping:
            jump_bytes = self._jumps[max(self._jumps, key=time.running.__getitem__)]
            places = f"{format_bytes(jump_bytes)} apart" if jump_bytes else "that lie at no fixed distance"
            evidence = (
                f"waits for memory: {time.of(self._jumps):.0%} of the samples fell on "
                f"{counted(list(self._jumps), 'instruction')} with addresses {places}"
            )
            yield Finding("memory", waiting, evidence)
        elif waiting and roof_percent is not None and roof_percent < _FAR_FROM_ROOF_PERCENT:
            evidence = (
                f"waits for memory: {time.of(self._accesses):.0%} of the samples fell on its loads and stores, though "
                f"the kernel is at only {roof_percent:.0f}% of the roof that holds if each operand is moved once"
            )
            yield Finding("memory", waiting, evidence)
