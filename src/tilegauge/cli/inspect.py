"""`tilegauge inspect`: reports on an .ireeprof capture, with the arguments of iree-profile."""

import argparse
import gc
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import NamedTuple

from tilegauge.cli.notes import note
from tilegauge.cli.parser import Parser
from tilegauge.core.errors import TilegaugeError, explained, suggestion


class _Verb(NamedTuple):
    summary: str
    flags: tuple[str, ...] = ()
    formats: tuple[str, ...] = ("text", "jsonl", "csv", "html")  # the first is the default


_CHOOSING = ("filter", "id")
_PER_DISPATCH = (*_CHOOSING, "dispatch_events")
_VERBS = {
    "explain": _Verb("hot kernels, idle time, peak memory and hints (the default)", _CHOOSING),
    "summary": _Verb("what the capture holds, and whether it is whole"),
    "statistics": _Verb("totals by kernel, queue operation and memory event"),
    "dispatch": _Verb("time by kernel; --id is an event", _PER_DISPATCH),
    "executable": _Verb("executables and their functions; --id is an executable", _PER_DISPATCH),
    "command": _Verb("command buffers and their executions; --id is a command buffer", _PER_DISPATCH),
    "queue": _Verb("submissions, waits and idle gaps; --id is a submission", _PER_DISPATCH),
    "memory": _Verb("peaks, pools and allocations; --id is an event or an allocation", _CHOOSING),
    "counter": _Verb("hardware counters and device metrics", (*_CHOOSING, "counter_samples")),
    "cat": _Verb("the header of every record"),
    "export": _Verb("every record as JSON, or a Perfetto trace", formats=("ireeperf-jsonl", "perfetto")),
}
_AS_RESULT = ("csv", "html")
_SWITCHES = ("dispatch_events", "counter_samples", "agents_md")
_NO_ATT = (
    "`att` needs ROCm's thread trace decoder, which tilegauge does not have; "
    "use `iree-profile att` from an IREE build with the AMDGPU driver"
)


def _parser() -> Parser:
    description = "Reports on a capture that an IREE tool wrote with --device_profiling_output."
    parser = Parser("inspect", "[VERB] CAPTURE", description)
    parser.epilog = "verbs:\n" + "".join(f"  {name:<12}{verb.summary}\n" for name, verb in _VERBS.items())
    add = parser.add
    add("words", nargs="*", help=argparse.SUPPRESS)
    add("--format", help="text (the default), jsonl, csv or html; for export, ireeperf-jsonl (the default) or perfetto")
    add("--filter", default="*", metavar="PATTERN", help="only names that match; * and ? are wildcards")
    add("--id", type=int, default=-1, help="only this id; what it names depends on the verb")
    add("--dispatch_events", action="store_true", help="with --format=jsonl: a row for each dispatch")
    add("--counter_samples", action="store_true", help="with --format=jsonl: a row for each counter in each sample")
    add("-o", "--output", default="", metavar="FILE", help="write here; .csv and .html choose the format")
    add("--tag", "--tags", dest="tags", action="append", default=[], metavar="NAME=VALUE", help="a leading CSV column")
    add("--append", action="store_true", help="add the rows to the .csv file, instead of replacing it")
    # The rest of iree-profile's flags: one prints its usage guide, and the other serves `att` alone.
    add("--agents_md", action="help", help=argparse.SUPPRESS)
    add("--rocm_library_path", default="", help=argparse.SUPPRESS)
    return parser


def _plain_switches(argv: list[str]) -> Iterator[str]:
    """IREE's tools also spell a switch as --name=true and --name=false."""
    for argument in argv:
        flag, equals, value = argument.partition("=")
        if not (equals and flag.removeprefix("--") in _SWITCHES and value in ("true", "1", "false", "0")):
            yield argument
        elif value in ("true", "1"):
            yield flag


def _verb_and_path(words: list[str]) -> tuple[str, str]:
    if words[:1] == ["att"] and (len(words) > 1 or not os.path.exists("att")):
        raise TilegaugeError(_NO_ATT)
    if not words or (len(words) == 1 and words[0] in _VERBS and not os.path.exists(words[0])):
        raise TilegaugeError("give the path of a capture: tilegauge inspect [VERB] CAPTURE")
    if len(words) > 1 and words[0] not in _VERBS:
        hint = suggestion(words[0], _VERBS) or f"; choose from {', '.join(_VERBS)}"
        raise TilegaugeError(f"{words[0]!r} is not a verb of inspect{hint}")
    if len(words) > 2:
        raise TilegaugeError("inspect reads one capture at a time")
    return words[0] if len(words) == 2 else "explain", words[-1]


def _check(name: str, form: str, path: str, args: argparse.Namespace) -> None:
    verb = _VERBS[name]
    if form not in verb.formats:
        choices = " or ".join(verb.formats) + suggestion(form, verb.formats)
        raise TilegaugeError(f"`{name}` has no format {form!r}; choose {choices}")
    given = {"filter": args.filter not in ("", "*"), "id": args.id >= 0}
    given |= {flag: getattr(args, flag) for flag in ("dispatch_events", "counter_samples", "rocm_library_path")}
    for flag in (flag for flag, value in given.items() if value):
        if flag not in verb.flags:
            takers = [other for other, its in _VERBS.items() if flag in its.flags] or ["att"]
            raise TilegaugeError(f"`{name}` does not take --{flag}; it is for {', '.join(takers)}")
        if flag in _SWITCHES and form not in ("jsonl", "csv"):
            raise TilegaugeError(f"--{flag} needs --format=jsonl or --format=csv")
    if (args.tags and form not in ("csv", "html")) or (args.append and (form != "csv" or not args.output)):
        raise TilegaugeError("--tag and --append are for a CSV file; name one with -o FILE.csv")
    if form == "html" and given["id"]:
        raise TilegaugeError("a page shows the whole capture, so takes no --id")
    if form == "perfetto" and not args.output and sys.stdout.isatty():
        raise TilegaugeError("a Perfetto trace is binary; add --output=FILE")
    if os.path.exists(args.output) and os.path.exists(path) and os.path.samefile(args.output, path):
        raise TilegaugeError("--output names the capture itself; choose another file")


@contextmanager
def _lean_imports() -> Iterator[None]:
    """Loading NumPy is most of a report's time. It goes faster without garbage collection and BLAS threads."""
    if "numpy" in sys.modules:
        yield
        return
    collecting, threads = gc.isenabled(), os.environ.get("OPENBLAS_NUM_THREADS")
    gc.disable()
    os.environ["OPENBLAS_NUM_THREADS"] = threads or "1"
    try:
        yield
    finally:
        if threads is None:
            del os.environ["OPENBLAS_NUM_THREADS"]
        gc.freeze()  # spares the collection at exit a walk over everything that was just imported
        if collecting:
            gc.enable()


def _write(pieces: Iterable[str | bytes], output: str) -> None:
    if output:
        # Imported here: pathlib takes a noticeable part of a short report's time.
        from pathlib import Path

        from tilegauge.core.files import replacing

        with replacing(Path(output)) as stream:
            stream.writelines(piece.encode() if isinstance(piece, str) else piece for piece in pieces)
        return
    with explained("cannot write the report"):
        for piece in pieces:
            if isinstance(piece, bytes):
                sys.stdout.buffer.write(piece)
            else:
                sys.stdout.write(piece)
        sys.stdout.flush()


def _as_result(verb: str, form: str, path: str, args: argparse.Namespace) -> None:
    """A page, and the CSV of `explain` and `dispatch`, hold the kernels. Any other CSV has the rows of the JSONL."""
    import json
    from pathlib import Path

    from tilegauge.capture.bundle import Bundle
    from tilegauge.capture.overview import capture_result
    from tilegauge.capture.query import Query
    from tilegauge.cli.flags import parse_tags
    from tilegauge.cli.output import show_all
    from tilegauge.records.result import Result
    from tilegauge.report.files import write_results

    tags, query = parse_tags(args.tags), Query(args.filter, args.id, args.dispatch_events or args.counter_samples)
    if form == "html" or (verb in ("explain", "dispatch") and not query.each_event and query.id < 0):
        result = capture_result(path, query).tagged(tags)
    else:
        bundle = Bundle(path)
        lines = "".join(import_module(f"tilegauge.capture.reports.{verb}").jsonl(bundle, query)).split("\n")
        rows = [json.loads(line) for line in lines if line]
        result = Result("capture", {}, {}, rows, summary={"warnings": list(bundle.warnings)}, tags=tags)
    if args.output:
        _warn(result.summary["warnings"])
        write_results(Path(args.output), [(path, result)], form, args.append)
    else:
        show_all([(path, result)], form)


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        note(f"tilegauge: warning: {warning}")


def main(argv: list[str]) -> int:
    args = _parser().parse_own(list(_plain_switches(argv)))
    if args.output == "-":
        args.output = ""
    verb, path = _verb_and_path(args.words)
    suffix = args.output.rpartition(".")[2].lower() if "." in args.output else ""
    form = args.format or (suffix if suffix in _AS_RESULT and verb != "export" else _VERBS[verb].formats[0])
    _check(verb, form, path, args)
    if form in _AS_RESULT:
        _as_result(verb, form, path, args)
        return 0
    with _lean_imports():
        from tilegauge.capture.bundle import Bundle
        from tilegauge.capture.query import Query

        report = getattr(import_module(f"tilegauge.capture.reports.{verb}"), form.replace("-", "_"))
    bundle = Bundle(path)
    _warn(bundle.warnings)
    _write(report(bundle, Query(args.filter, args.id, args.dispatch_events or args.counter_samples)), args.output)
    return 0
