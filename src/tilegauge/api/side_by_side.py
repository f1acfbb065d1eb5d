"""Works through a run's problems: in order on one machine, and side by side on a cluster's executors."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import chain
from queue import SimpleQueue
from typing import TypeVar

from tilegauge.tuning.session import Session

T = TypeVar("T")
R = TypeVar("R")


def side_by_side(
    sessions: Sequence[Session], items: Sequence[T], work: Callable[[Session, T], Iterable[R]]
) -> Iterator[R]:
    """Yields each item's rows, in the items' order. After Ctrl-C or an error, it yields those finished, and raises."""
    cluster = sessions[0].cluster
    if not cluster or len(sessions) == 1 or len(items) == 1:
        for item in items:
            yield from work(sessions[0], item)
        return
    rows: list[list[R]] = [[] for _ in items]
    idle: SimpleQueue[Session] = SimpleQueue()
    for session in sessions:
        idle.put(session)

    def work_on(number: int) -> None:
        session = idle.get()
        try:
            for row in work(session, items[number]):
                rows[number].append(row)
        finally:
            idle.put(session)

    pool = ThreadPoolExecutor(len(sessions), thread_name_prefix="cluster executor")
    try:
        pending = {pool.submit(work_on, number) for number in range(len(items))}
        while pending:
            done, pending = wait(pending, timeout=0.1)
            for future in done:
                future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        cluster.interrupt_other_threads()
        pool.shutdown()
        yield from chain.from_iterable(rows)
