"""Works through a run's problems: in order on one machine, and side by side on a cluster's devices."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from tilegauge.core.result import Row
from tilegauge.workflows.session import Session

T = TypeVar("T")


@dataclass
class _Outcome:
    rows: list[Row] = field(default_factory=list)
    done: threading.Event = field(default_factory=threading.Event)


def in_lanes(
    sessions: Sequence[Session], items: Sequence[T], work: Callable[[Session, T], Iterable[Row]]
) -> Iterator[Row]:
    """Each item's rows, in the items' order. After Ctrl-C, all that were finished, and then the interrupt."""
    if len(sessions) == 1 or len(items) == 1:
        for item in items:
            yield from work(sessions[0], item)
        return
    waiting: queue.SimpleQueue[int] = queue.SimpleQueue()
    for number in range(len(items)):
        waiting.put(number)
    outcomes, errors = [_Outcome() for _ in items], list[BaseException]()

    def lane(session: Session) -> None:
        while not errors:
            try:
                outcome = outcomes[number := waiting.get_nowait()]
            except queue.Empty:
                return
            try:
                for row in work(session, items[number]):
                    outcome.rows.append(row)
                outcome.done.set()
            except BaseException as error:
                errors.append(error)

    threads = [threading.Thread(target=lane, args=[session], daemon=True) for session in sessions]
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
