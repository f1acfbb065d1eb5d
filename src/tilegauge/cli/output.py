"""Progress on standard error, and a result on standard output and in files."""

import signal
import sys
import threading
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bar
from rich.text import Text

from tilegauge.api.options import Listener, Progress
from tilegauge.cli.flags import parse_tags
from tilegauge.cli.main import EXIT_FINDING, EXIT_INTERRUPTED
from tilegauge.cli.notes import note
from tilegauge.compiler.install import untried
from tilegauge.compiler.recipe import FLAGS_FILE
from tilegauge.core import terminal
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import FORMATS, RESULT_FILE
from tilegauge.core.overwrite import check_replaceable
from tilegauge.core.units import printable
from tilegauge.records.result import Interrupted, R, Result
from tilegauge.report.circumstances import warnings
from tilegauge.report.csv_file import read_sheet
from tilegauge.report.files import KINDS, Named, rendered, write_results
from tilegauge.report.page import check_installed
from tilegauge.report.text import result_text

_REDRAW_S = 0.15
_LOG_LINE_S = 5.0


def print_text(text: Text, stderr: bool = False) -> None:
    Console(soft_wrap=True, highlight=False, stderr=stderr).print(text)


@contextmanager
def _progress() -> Iterator[Listener]:
    """Draws a bar on a terminal, and else a line now and then. It uses no thread, which would disturb timing."""
    console = Console(stderr=True)
    live = console.is_terminal and not console.is_dumb_terminal
    columns = BarColumn(20), TaskProgressColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    last = 0.0 if live else time.monotonic()
    bar = Bar(*columns, console=console, auto_refresh=False, transient=True, disable=not live, redirect_stdout=False)
    task = bar.add_task("starting")

    def listen(progress: Progress) -> None:
        nonlocal last
        if time.monotonic() - last < (_REDRAW_S if live else _LOG_LINE_S):
            return
        last, done, total = time.monotonic(), progress.problems_done, progress.problems
        text = printable(f"{progress.problem}: {progress.activity}")
        if live:
            bar.update(task, completed=done, total=total, description=text, refresh=True)
        else:
            note(f"[{done / total:4.0%}] {text}")

    with bar:
        yield listen


def run_workflow(workflow: Callable[..., Result[R]], resumes: bool = True) -> Result[R]:
    """Runs a verb and shows its progress. After Ctrl-C or a plain `kill`, the result holds what was finished."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGTERM, signal.default_int_handler) if in_main_thread else None
    try:
        with _progress() as listener:
            result = workflow(on_progress=listener)
    except Interrupted as stop:
        note("tilegauge: interrupted" + ("; the same command carries on from here" if resumes else ""))
        return stop.result
    finally:
        if before is not None:
            signal.signal(signal.SIGTERM, before)
    if warning := untried(str(result.machine.get("iree_compiler"))):
        note(f"warning: {warning}")
    return result


def show_all(results: Sequence[Named], format: str) -> None:
    if format != "text":
        text = rendered(results, format)
        # A name's control characters are data in a file, and would be commands to a terminal.
        sys.stdout.write("\n".join(map(printable, text.split("\n"))) if sys.stdout.isatty() else text)
    for number, (name, result) in enumerate(results):
        if format == "text" and (result.results or result.kind == "capture"):
            if number:
                print()
            if len(results) > 1:
                print_text(Text(printable(name), "bold"))
            print_text(result_text(result, terminal.width()))
        sys.stdout.flush()
        for warning in warnings(result):
            note(f"warning: {warning}")


class ResultFiles:
    """Where a verb's result goes. The files are checked at once, so that no run is lost for want of a place."""

    def __init__(self, args: Namespace, sources: Sequence[str]) -> None:
        self.paths: list[Path] = list({path.resolve(): path for path in args.output}.values())
        self.tags, self._append, self._format = parse_tags(args.tags), args.append, args.format
        for path in self.paths:
            if not (format := FORMATS.get(path.suffix.lower())):
                raise TilegaugeError(f"-o takes a file that ends in .json, .csv, .md or .html, not {path}")
            if path.name == RESULT_FILE and path.exists() and any(path.parent.glob(f"*/{FLAGS_FILE}")):
                raise TilegaugeError(f"cannot write {path}: it lists what `tune` delivered there; write elsewhere")
            if format == "html":
                check_installed()
            if adds := self._append and format == "csv":
                read_sheet(path)
            check_replaceable(path, KINDS[format], sources, adds)
        if self._append and not any(path.suffix.lower() == ".csv" for path in self.paths):
            raise TilegaugeError("--append adds rows to a CSV file; name one with -o FILE.csv")

    def save(self, results: Sequence[Named], appends: bool = True) -> None:
        """Writes every file that can be written, and then raises the first error."""
        errors = []
        for path in self.paths:
            if self._append and not appends and path.suffix.lower() == ".csv":
                continue
            try:
                write_results(path, results, FORMATS[path.suffix.lower()], self._append)
            except TilegaugeError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def finish(self, result: Result) -> int:
        """Writes the files, prints the result even if a file cannot be written, and returns the exit status."""
        results = [("", result.tagged(self.tags))]
        try:
            if result.results:
                # The `tune` that carries on times every winner again, and appends it then.
                self.save(results, appends=not (result.interrupted and result.kind == "tune"))
        finally:
            show_all(results, self._format)
        return exit_status(result)


def exit_status(result: Result) -> int:
    if result.interrupted:
        return EXIT_INTERRUPTED
    # Between saved runs, only a failure that is new counts, and that is a regression.
    failed = result.failed and result.settings.get("method") != "saved"
    return EXIT_FINDING if failed or result.regressions else 0
