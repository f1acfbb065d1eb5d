"""tilegauge extract"""

import json
import shlex
from dataclasses import asdict
from pathlib import Path

from tilegauge.api.options import ExtractOptions
from tilegauge.cli.flags import MODELS, add_size_flags, add_target_flags, add_toolchain_flags, options_of
from tilegauge.cli.notes import note
from tilegauge.cli.parser import Parser
from tilegauge.core.kernel_names import short_names
from tilegauge.core.terminal import width, wrapped
from tilegauge.core.units import few


def main(argv: list[str]) -> int:
    purpose = "Writes one kernel's source, inputs, IR and assembly, as a reproducer that needs only IREE."
    parser = Parser("extract", "MODEL", purpose)
    add = parser.add
    add("model", metavar="MODEL", help=f"{MODELS}, or a tuned folder")
    help = "its name or its node's, with * for anything; of several, one that fails, or the largest (default: *)"
    add("--kernel", default="*", metavar="PATTERN", help=help)
    add("-o", "--output", type=Path, default=Path("extracted"), metavar="DIR", help="(default: extracted)")
    add_size_flags(add)
    add("--input", dest="inputs", action="append", metavar="VALUE", help="as for `profile` (default: random)")
    add("--function", metavar="NAME", help="the function to call (default: main, or the only one)")
    add("--parameters", action="append", metavar="[SCOPE=]FILE", help="a file of weights that the module reads")
    add_target_flags(add, "cpu|vulkan|cuda|rocm")
    add("--timeout", metavar="TIME", help="the limit for one compile or one call (default 10m)")
    add_toolchain_flags(add)
    add("--format", choices=("text", "json"), default="text", help="of standard output")
    args = parser.parse(argv)

    from tilegauge.api.extract import extract

    found = extract(args.model, kernel=args.kernel, output=args.output, **options_of(args, ExtractOptions))
    if args.format == "json":
        print(json.dumps(asdict(found), default=str, indent=2))
        return 0
    name, *others = short_names([found.kernel, *found.others]).values()
    lines = [f"Wrote {name}{f', from {few(found.nodes, 1)},' if found.nodes else ''} to {found.folder}."]
    lines += [f"It holds {', '.join(found.files)}.", *(f"{text}." for text in found.notes)]
    if others:
        lines.append(f"These match too: {few(others)}.")
    print("\n".join(wrapped(line, width()) for line in lines), flush=True)
    note("To build, check and time it with IREE alone:", f"sh {shlex.quote(str(found.folder / 'run.sh'))}")
    return 0
