"""Times the two sides' compilers in alternation. A cached build's time may be from a day when the machine was busy."""

from collections.abc import Sequence
from dataclasses import replace

from tilegauge.api.comparing.entry import Entry
from tilegauge.compiler.build import Binary, Poll
from tilegauge.tuning.session import Session, open_session

_ROUNDS = 3


def time_compiles(session: Session, entries: Sequence[Entry], on_poll: Poll) -> None:
    """Gives the binary of each side that was compiled here the shortest of a few compile times."""
    compiled = [entry for entry in entries if entry.build and entry.binary]
    by_round = [[_compile_ns(session, entry, on_poll) for entry in compiled] for _ in range(_ROUNDS)]
    for entry, times_ns in zip(compiled, zip(*by_round, strict=True), strict=True):
        assert entry.binary
        entry.binary = replace(entry.binary, compile_ns=min(filter(None, times_ns), default=None))


def _compile_ns(session: Session, entry: Entry, on_poll: Poll) -> int | None:
    assert entry.build
    with (
        session.compiler.cache.scratch() as empty_cache,
        open_session(replace(session.settings, cache_dir=empty_cache), runs=False) as fresh,
    ):
        (binary,) = entry.side.compile(fresh, [entry.build], on_poll)
    return binary.compile_ns if isinstance(binary, Binary) else None
