"""Progress on standard error, and a result on standard output."""

from __future__ import annotations

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bar

from tilegauge.cli.main import EXIT_FINDING, EXIT_INTERRUPTED
from tilegauge.core.files import write_whole
from tilegauge.core.progress import Listener, Progress
from tilegauge.core.result import Interrupted, Result
from tilegauge.core.units import printable
from tilegauge.report.csv_file import result_csv
from tilegauge.report.profile import profile_text
from tilegauge.report.tables import result_table, warnings
from tilegauge.report.terminal import table_text

FILE_FORMATS: dict[str, Callable[[Result], str]] = {"json": Result.to_json, "csv": result_csv}
_REDRAW_S = 0.15
_LOG_LINE_S = 5.0


def note(text: str) -> None:
    print(printable(text), file=sys.stderr)


@contextmanager
def _progress() -> Iterator[Listener]:
    """A bar on a terminal, and elsewhere a line now and then. No thread draws it, since that would disturb timing."""
    console = Console(stderr=True)
    live = console.is_terminal and not console.is_dumb_terminal
    columns = BarColumn(20), TaskProgressColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    last = 0.0 if live else time.monotonic()
    with Bar(
        *columns, console=console, auto_refresh=False, transient=True, disable=not live, redirect_stdout=False
    ) as bar:
        task = bar.add_task("starting")

        def listen(progress: Progress) -> None:
            nonlocal last
            if time.monotonic() - last < (_REDRAW_S if live else _LOG_LINE_S):
                return
            last = time.monotonic()
            text = printable(f"{progress.problem}: {progress.activity}")
            if live:
                bar.update(
                    task, completed=progress.problems_done, total=progress.problems, description=text, refresh=True
                )
            else:
                note(f"[{progress.problems_done / progress.problems:4.0%}] {text}")

        yield listen


def run_workflow(workflow: Callable[[Listener], Result]) -> Result:
    """After Ctrl-C or a plain `kill`, the result holds what was finished."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGTERM, signal.default_int_handler) if in_main_thread else None
    try:
        with _progress() as listener:
            return workflow(listener)
    except Interrupted as stop:
        note("tilegauge: interrupted; the same command carries on from here")
        return stop.result
    finally:
        if before is not None:
            signal.signal(signal.SIGTERM, before)


def show(result: Result, format: str) -> None:
    if format in FILE_FORMATS:
        sys.stdout.write(FILE_FORMATS[format](result))
    elif result.results:
        text = profile_text(result) if result.kind == "profile" else table_text(result_table(result))
        Console(soft_wrap=True, highlight=False).print(text)
    sys.stdout.flush()
    for warning in warnings(result):
        note(f"warning: {warning}")


def save_and_show(result: Result, paths: Sequence[Path], format: str) -> None:
    """If a file cannot be written, the result is still shown."""
    try:
        for path in paths if result.results else ():
            write_whole(path, FILE_FORMATS[path.suffix[1:].lower()](result))
    finally:
        show(result, format)


def exit_status(result: Result) -> int:
    return EXIT_INTERRUPTED if result.interrupted else EXIT_FINDING if result.failed else 0
