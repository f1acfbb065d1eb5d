"""`tilegauge inspect`: reports on an .ireeprof capture, with the arguments of iree-profile."""

import argparse
import gc
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tilegauge.cli.flags import parse_tags
from tilegauge.cli.notes import note
from tilegauge.cli.parser import Parser
from tilegauge.core.errors import TilegaugeError, explained, suggestion
from tilegauge.core.units import printable

# A report takes a tenth of a second, so it imports only what its own format needs.
if TYPE_CHECKING:
    from tilegauge.capture.bundle import Bundle
    from tilegauge.capture.query import Query
    from tilegauge.core.overwrite import Kind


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
# By a file's suffix. A format that no verb has is refused, so that no name says what its file is not.
_FORMATS = {"txt": "text", "ndjson": "jsonl", "htm": "html", "pftrace": "perfetto", "perfetto-trace": "perfetto"}
_FORMATS |= {own: own for own in ("jsonl", "csv", "html", "perfetto", "json", "md", "tsv", "xlsx", "gz")}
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
    add(
        "-o",
        "--output",
        default="",
        metavar="FILE",
        help="write here; the suffix chooses the format",
    )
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


def _format(name: str, args: argparse.Namespace) -> str:
    formats = _VERBS[name].formats
    named = _FORMATS.get(os.path.splitext(args.output)[1].lower().removeprefix("."))
    form = args.format or (named if (name, named) != ("export", "jsonl") else None) or formats[0]
    if form not in formats:
        source = "" if args.format else f", which the name {args.output} asks for"
        choices = " or ".join(formats) + suggestion(form, formats)
        raise TilegaugeError(f"`{name}` has no format {form!r}{source}; choose {choices}")
    return form


def _check(name: str, form: str, args: argparse.Namespace) -> None:
    verb = _VERBS[name]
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


def _kind(form: str, capture: str) -> "Kind":
    from tilegauge.core.overwrite import Kind

    if form == "html":
        from tilegauge.report.files import KINDS

        return KINDS["html"]
    if form == "csv":
        from tilegauge.report.csv_file import CSV_FILE

        return CSV_FILE
    if form == "text":
        return Kind("a capture's report", rb"([^\n]*\.ireeprof|%b):\s" % re.escape(os.fsencode(capture)))
    if form == "perfetto":
        return Kind("a Perfetto trace", rb"\n\x04P\x01h\x01")
    return Kind("a capture's rows", rb'\{"(type":"(file|\w+_event|\w*summary|counter_sample)"|schema_version":)')


def _pieces(verb: str, form: str, bundle: "Bundle", query: "Query", tags: dict[str, str]) -> Iterable[str | bytes]:
    if form == "html":
        from tilegauge.capture.overview import capture_result
        from tilegauge.report.files import rendered

        return [rendered([(bundle.path, capture_result(bundle.path, query).tagged(tags))], form)]
    if form == "csv":
        from tilegauge.report.capture_csv import add_report
        from tilegauge.report.csv_file import Sheet

        add_report(sheet := Sheet(), verb, bundle, query, tags)
        return chain([sheet.text()], sheet.more)
    if form == "perfetto":
        from tilegauge.capture.timeline import trace

        return trace(bundle)
    from tilegauge.capture.rows import json_lines

    report = import_module(f"tilegauge.capture.reports.{verb}")
    return report.text(bundle, query) if form == "text" else json_lines(report.rows(bundle, query))


def _print(pieces: Iterable[str | bytes]) -> None:
    with explained("cannot write the report"):
        for piece in pieces:
            if isinstance(piece, bytes):
                sys.stdout.buffer.write(piece)
            else:  # a name's control characters are data in a file, and would be commands to a terminal
                sys.stdout.write("\n".join(map(printable, piece.split("\n"))) if sys.stdout.isatty() else piece)
        sys.stdout.flush()


def main(argv: list[str]) -> int:
    args = _parser().parse_own(list(_plain_switches(argv)))
    if args.output == "-":
        args.output = ""
    verb, path = _verb_and_path(args.words)
    form, tags = _format(verb, args), parse_tags(args.tags)
    _check(verb, form, args)
    with _lean_imports():
        from tilegauge.capture.bundle import Bundle
        from tilegauge.capture.query import Query

        import_module(f"tilegauge.capture.reports.{verb}")
    if args.output:
        from tilegauge.core.overwrite import check_replaceable, replacing_output

        check_replaceable(Path(args.output), _kind(form, path), [path], args.append)
    bundle, query = Bundle(path), Query(args.filter, args.id, args.dispatch_events or args.counter_samples)
    for warning in bundle.warnings:
        note(f"tilegauge: warning: {warning}")
    if args.append:
        from tilegauge.report.capture_csv import add_report
        from tilegauge.report.csv_file import editing

        with editing(Path(args.output), append=True) as sheet:
            add_report(sheet, verb, bundle, query, tags)
    elif args.output:
        with replacing_output(Path(args.output), _kind(form, path)) as stream:
            for piece in _pieces(verb, form, bundle, query, tags):
                stream.write(piece.encode() if isinstance(piece, str) else piece)
    else:
        _print(_pieces(verb, form, bundle, query, tags))
    return 0
