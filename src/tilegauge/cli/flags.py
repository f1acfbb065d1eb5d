"""The flags that several verbs share, and the options that they become."""

import re
from argparse import ArgumentTypeError, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar, cast

from tilegauge.cli.notes import note
from tilegauge.cli.parser import Add
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.releases import needs_install
from tilegauge.core.settings import Settings

T = TypeVar("T")
MODELS = "an .onnx, .pt2, .tflite, .jax, .mlir or .mlirbc file"
AN_IREE = "a release such as 3.12, a virtual environment or a build folder"


def options_of(args: Namespace, kind: type[T]) -> T:
    """Returns the options of that kind which the verb has flags for. A flag's `dest` is the name of its option."""
    options = {name: value for name, value in vars(args).items() if name in kind.__annotations__}
    if "dims" in options:
        options["dims"] = _each_once("--dim", options["dims"])
    note_installs(args, [options.get(name) for name in ("iree", "iree_a", "iree_b") if "cache_dir" in options])
    return cast(T, options)


def note_installs(args: Namespace, irees: Sequence[str | None]) -> None:
    """Says why the run will be slow to start, if it needs releases that the cache lacks."""
    cache = Settings(cache_dir=args.cache_dir).cache if any(irees) else Path()
    if missing := [name for name in dict.fromkeys(irees) if name and needs_install(name, cache)]:
        note(f"IREE {', '.join(missing)} will be installed into {cache}.")


def _each_once(flag: str, pairs: Sequence[tuple[str, T]]) -> dict[str, T]:
    values = dict(pairs)
    for name, value in pairs:
        if value != values[name]:
            raise TilegaugeError(f"{flag} gives {name} twice, as {value} and as {values[name]}")
    return values


def add_cache_flag(add: Add) -> None:
    help = "for binaries and trials (default: $TILEGAUGE_CACHE_DIR, or the user's cache folder)"
    add("--cache-dir", metavar="DIR", help=help)


def add_toolchain_flags(add: Add) -> None:
    add("--iree", metavar="IREE", help=f"the IREE to compile and run with: {AN_IREE} (default: the installed one)")
    add("--iree-bin-dir", metavar="DIR", help="the folder of programs in your own build, to compile and run with")
    add_cache_flag(add)


def add_target_flags(add: Add, targets: str) -> None:
    add("--target", metavar=targets, help="what to compile for")
    help = "such as znver4, cortex-a76, sm_80, gfx942 or host (default: this machine's)"
    add("--arch", metavar="NAME", help=help)
    add("-j", "--threads", type=int, metavar="N", help="runtime threads (default: one for each core)")


def add_side_flags(add: Add) -> None:
    for letter in "ab":
        side = letter.upper()
        add(f"--flags-{letter}", metavar="'FLAG...'", help=f"compiler flags for {side} alone")
        add(f"--iree-{letter}", metavar="IREE", help=f"{side}'s IREE: {AN_IREE}")
        add(f"--python-{letter}", metavar="COMMAND", help=f"the interpreter whose runtime runs {side}")


def add_build_threshold_flags(add: Add, consequence: str) -> None:
    for name, what in (("compile", "compile time"), ("size", "module's size"), ("dispatch", "count of dispatches")):
        add(f"--{name}-threshold", metavar="N%", help=f"{consequence} if the {what} grows by more")


def add_format_flag(add: Add) -> None:
    add("--format", choices=("text", "json", "csv", "markdown"), default="text", help="of standard output")


def add_common_flags(add: Add, targets: str, peer: str, timeout: str) -> None:
    add_target_flags(add, targets)
    add("--peer", action="store_true", help=f"also time {peer}")
    add("--python", metavar="COMMAND", help="the interpreter that runs modules: Torq's, or 'ssh board python3'")
    add("--timeout", metavar="TIME", help=f"the limit for one compile or one call (default {timeout})")
    add_toolchain_flags(add)
    add_format_flag(add)


def _dim(text: str) -> tuple[str, int | list[int]]:
    name, _, listed = text.rpartition("=")
    sizes = [size.strip() for size in listed.split(",")]
    if not name or not all(map(str.isdecimal, sizes)):
        raise ArgumentTypeError(f"write NAME=N, or NAME=N,N,... for a size that stays open, not {text!r}")
    return name, list(map(int, sizes)) if sizes[1:] else int(sizes[0])


def _feed(text: str) -> tuple[str, str]:
    output, _, input = text.partition("=")
    if not output or not input:
        raise ArgumentTypeError(f"write OUTPUT=INPUT, such as 1=2, not {text!r}")
    return output, input


def add_function_flags(add: Add) -> None:
    add("--function", metavar="NAME", help="the function to call (default: main, or the only one)")
    help = "@x.npy, 2x4xf32=1 or 4xbf16=@x.bin, for each argument (default: random)"
    add("--input", dest="inputs", action="append", metavar="VALUE", help=help)
    help = "likewise, for each result"
    add("--expected-output", "--expected_output", dest="expected_outputs", action="append", metavar="VALUE", help=help)
    add("--rtol", type=float, metavar="X", help="relative tolerance (default: follows from the types)")
    add("--atol", type=float, metavar="X", help="absolute tolerance")


def add_size_flags(add: Add) -> None:
    help = "one call's inputs, by name, or a folder of such files; may be repeated"
    add("--case", dest="cases", action="append", metavar="FILE.npz", help=help)
    help = "sets an open size of a model; with a list it stays open, and each value is timed"
    add("--dim", dest="dims", type=_dim, action="append", default=[], metavar="NAME=N[,N...]", help=help)


def add_model_flags(add: Add) -> None:
    add_size_flags(add)
    help = "an .irpa, .safetensors or .gguf file that the module reads"
    add("--parameters", action="append", metavar="[SCOPE=]FILE", help=help)
    help = "an output that is the next call's input, by position or ONNX name; a decoder's cache is paired without it"
    add("--feed-back", type=_feed, action="append", metavar="OUTPUT=INPUT", help=help)


def add_max_error_flag(add: Add) -> None:
    help = "such as 2%%: give up precision for speed, layer by layer, within this error on the inputs of --case"
    add("--max-error", metavar="SHARE", help=help)


def add_output_flag(add: Add, help: str = "also write a .json, .csv, .md or .html file") -> None:
    add("-o", "--output", type=Path, action="append", default=[], metavar="PATH", help=help)
    help = "labels the run; in CSV, a leading column"
    add("--tag", "--tags", dest="tags", action="append", default=[], metavar="NAME=VALUE", help=help)
    add("--append", action="store_true", help="add the rows to the .csv file, instead of replacing it")


def parse_tags(texts: Sequence[str]) -> dict[str, str]:
    """Reads `NAME=VALUE`, or dispatch_profiler's `NAME:VALUE,NAME:VALUE`. A comma that starts no pair is text."""
    tags = []
    for text in texts:
        mark = found[0] if (found := re.search("[=:]", text)) else "="
        for pair in re.split(rf",(?=\w[\w .-]*{mark})", text):
            name, marked, value = pair.partition(mark)
            if not (marked and name.strip()):
                raise TilegaugeError(f"--tag: write NAME=VALUE, not {pair!r}")
            tags.append((name.strip(), value))
    return _each_once("--tag", tags)
