"""Picks the verb, and turns errors into a message and an exit status."""

import argparse
import gc
import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from tilegauge import __version__
from tilegauge.cli.notes import note
from tilegauge.core.errors import ListingError, TilegaugeError, TilegaugeWarning, suggestion

# Each verb is a module of this package with `main(argv) -> int`, imported only when it is used.
VERBS = {
    "profile": "time a whole model, and say where the time goes",
    "tune": "search for the fastest build of a kernel or a whole model",
    "build": "deliver a model for any machine, without measuring",
    "check": "say whether what tune delivered still applies",
    "bench": "compile, verify and time kernels",
    "extract": "write one kernel of a model as a reproducer",
    "bisect": "find the first release or the fewest flags behind a change",
    "reduce": "cut a failure or a regression down to a small reproducer",
    "inspect": "report on an .ireeprof capture",
    "compare": "say what got faster or slower between two runs or builds",
    "report": "show saved results as a page, a table or CSV",
    "dispatch-profiler": "generate, compile and profile as IREE's old tool did",
    "cache": "say what the cache holds, or clear it",
    "doctor": "say what works here, and how to mend the rest",
}
_FLAGS = ("-h", "--help", "--version")

EXIT_FINDING = 1
EXIT_USAGE = 2
EXIT_INTERRUPTED = 130
EXIT_CLOSED_PIPE = 141


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tilegauge", "tilegauge [--version] VERB ...")
    parser.description = "Finds where an IREE program spends its time, makes it faster, and\nchecks its answers."
    verbs = "".join(f"  {verb:<19}{summary}\n" for verb, summary in VERBS.items())
    parser.epilog = f"verbs:\n{verbs}\n`tilegauge VERB --help` lists a verb's flags."
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--version", action="version", version=f"tilegauge {__version__}")
    parser.add_argument("verb", choices=VERBS, metavar="VERB", help=argparse.SUPPRESS)
    return parser


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    note(f"warning: {message}")


def main(argv: Sequence[str]) -> int:
    try:
        if argv and argv[0] not in VERBS and not argv[0].startswith("-"):
            raise TilegaugeError(f"there is no verb {argv[0]!r}{suggestion(argv[0], list(VERBS)) or '; see --help'}")
        if argv and argv[0].startswith("-") and not any(flag.startswith(argv[0]) for flag in _FLAGS):
            raise TilegaugeError(f"unknown flag {argv[0]}{suggestion(argv[0], _FLAGS) or '; a verb comes first'}")
        verb = _parser().parse_args(argv[:1] or ["--help"]).verb
        with warnings.catch_warnings(action="default", category=TilegaugeWarning):
            warnings.showwarning = _show_warning
            status: int = import_module(f"tilegauge.cli.{verb.replace('-', '_')}").main(list(argv[1:]))
        sys.stdout.flush()
        return status
    except SystemExit as stop:  # argparse ends --help and usage errors this way
        return int(stop.code or 0)
    except ListingError as error:
        for line in (f"tilegauge: {error.heading}", *(f"- {cause}" for cause in error.causes)):
            note(line)
        return EXIT_USAGE
    except TilegaugeError as error:
        note(f"tilegauge: {error}")
        return EXIT_USAGE
    except KeyboardInterrupt:
        note("tilegauge: interrupted")
        return EXIT_INTERRUPTED
    except BrokenPipeError:
        # Python flushes standard output again at exit, and would report the closed pipe there.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_CLOSED_PIPE
    except OSError as error:  # a full or read-only disk can show at any step
        where = f"{os.fsdecode(error.filename)}: " if isinstance(error.filename, str | bytes | os.PathLike) else ""
        note(f"tilegauge: {where}{error.strerror or error}")
        return EXIT_USAGE
    except MemoryError:
        note("tilegauge: out of memory; try smaller problems, or fewer --compile-jobs")
        return EXIT_USAGE


def run() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the locale cannot spell must not lose the table
    gc.set_threshold(20_000)  # with Python's default, a report of many rows spends a quarter of its time collecting
    sys.exit(main(sys.argv[1:]))
