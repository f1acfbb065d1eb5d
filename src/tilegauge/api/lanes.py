"""Works through a run's problems: in order on one machine, and side by side on a cluster's devices."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from tilegauge.tuning.session import Session

T = TypeVar("T")
R = TypeVar("R")


@dataclass
class _Outcome(Generic[R]):
    rows: list[R] = field(default_factory=list)
    done: threading.Event = field(default_factory=threading.Event)


def in_lanes(sessions: Sequence[Session], items: Sequence[T], work: Callable[[Session, T], Iterable[R]]) -> Iterator[R]:
    """Each item's rows, in the items' order. After Ctrl-C, all that were finished, and then the interrupt."""
    if len(sessions) == 1 or len(items) == 1:
        for item in items:
            yield from work(sessions[0], item)
        return
    # Each lane starts on an item of its own, so that a short run is spread over the devices too.
    waiting = deque(range(len(sessions), len(items)))
    outcomes, errors = [_Outcome[R]() for _ in items], list[BaseException]()

    def lane(session: Session, number: int) -> None:
        while not errors:
            try:
                for row in work(session, items[number]):
                    outcomes[number].rows.append(row)
            except BaseException as error:
                errors.append(error)
                return
            outcomes[number].done.set()
            try:
                number = waiting.popleft()
            except IndexError:
                return

    firsts = zip(sessions, range(len(items)), strict=False)
    threads = [threading.Thread(target=lane, args=first, daemon=True) for first in firsts]
    for thread in threads:
        thread.start()
    given = 0
    try:
        while given < len(outcomes) and not errors:
            if outcomes[given].done.wait(0.1):
                given += 1
                yield from outcomes[given - 1].rows
    except KeyboardInterrupt as stop:
        errors.insert(0, stop)
    finally:
        if given < len(outcomes):
            errors.append(KeyboardInterrupt())
            assert sessions[0].cluster
            sessions[0].cluster.interrupt([thread.ident or 0 for thread in threads])
            for thread in threads:
                thread.join()
    for outcome in outcomes[given:]:
        yield from outcome.rows
    if errors:
        raise errors[0]
