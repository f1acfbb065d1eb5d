"""How a dispatch's work is shared among the threads, and what that costs."""

import math
from collections.abc import Callable

from tilegauge.ir.sizes import Size, ceil_div, is_open, least, most, round_up, typical
from tilegauge.ir.writing.claims import RESERVED
from tilegauge.ir.writing.executable import Executable, Index, Length, tail_of
from tilegauge.targets.cpu.target import Cpu

_WORKGROUP_CYCLES = 1000  # to take one, and for its streams of loads to get going
# A core that is held up keeps the others waiting for some of its last workgroup.
_STRAGGLING = 0.05
_SMALLEST_SHARE = 4  # a workgroup that would have so many times fewer rows than usual is not worth a thread


def dispatch_cycles(cpu: Cpu, workgroups: int, workgroup_cycles: float) -> float:
    """Returns how long a dispatch takes, from its start until all of its threads have met at the barrier."""
    busy = min(workgroups, cpu.threads)
    if busy <= 1:
        return workgroups * (workgroup_cycles + _WORKGROUP_CYCLES)
    taken = RESERVED if workgroups >= RESERVED * busy else 1
    rounds, rest = divmod(workgroups, taken * busy)
    in_sequence = rounds * taken + min(rest, taken) + _STRAGGLING * taken
    return in_sequence * (workgroup_cycles + _WORKGROUP_CYCLES) + cpu.chip.barrier_cycles * math.log2(busy)


def workgroup_counts(cpu: Cpu) -> list[int]:
    """Returns the numbers of workgroups that are worth rating: for a few of the threads, or a few for each."""
    for_some = [1 << bit for bit in range((cpu.threads - 1).bit_length())]
    return [*for_some, *(cpu.threads * each for each in range(1, RESERVED))]


def share(cpu: Cpu, count: Size, item_cycles: float, step: int = 1) -> tuple[float, int]:
    """Shares out equal items. Returns the dispatch's cycles, and the multiple of `step` that each workgroup takes."""
    items = max(1, typical(count))
    sizes = {round_up(math.ceil(items / workgroups), step) for workgroups in workgroup_counts(cpu)}
    return min((dispatch_cycles(cpu, math.ceil(items / size), min(size, items) * item_cycles), size) for size in sizes)


def row_group_count(rows: Size, height: int, threads: int) -> Size:
    """Returns the number of workgroups for rows of which each takes up to `height`, if those are all the workgroups.

    Open rows that are worth sharing keep all threads equally busy at any size, unless they are very few.
    """
    count = ceil_div(rows, height)
    if not is_open(rows) or threads == 1 or typical(count) < threads:
        return count
    return least(round_up(count, threads), ceil_div(rows, math.ceil(height / _SMALLEST_SHARE)))


def even_rows(rows: Size, height: int, step: int, threads: int) -> tuple[Size, Size]:
    """Returns that number, and the rows of each. Open ones are shared out evenly, in multiples of `step`."""
    count = row_group_count(rows, height, threads)
    return count, round_up(ceil_div(rows, most(count, 1)), step) if is_open(rows) else height


def vectors_of_piece(
    code: Executable, length: Size, first: Index, span: Size, lanes: int, body: Callable[[Index, Length], None]
) -> None:
    """Is `Executable.in_vectors` for a workgroup's `span` elements of a run, from `first`. Both are whole vectors."""
    rest = length % lanes
    whole = length - rest
    if whole != 0:
        with code.loop(first, code.least(first + span, whole), lanes) as at:
            body(at, lanes)
    is_last = code.both(code.below(0, rest), code.below(whole - first, span))
    code.branch(is_last, lambda: body(whole, tail_of(lanes, rest)))
