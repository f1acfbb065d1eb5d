"""tilegauge tune"""

from __future__ import annotations

import shlex
from pathlib import Path

from tilegauge.cli.arguments import kernel_parser, parse
from tilegauge.cli.model_flags import add_model_flags
from tilegauge.cli.result_flags import add_output_flag, folder_and_outputs
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import RESULT_FILE

_DEFAULT_FOLDER = Path("tuned")


def main(argv: list[str]) -> int:
    parser = kernel_parser(
        "tune",
        "Searches for the fastest build of each kernel or model, checks it, and writes it to a folder.",
    )
    add = (group := parser.add_argument_group("tune")).add_argument
    add(
        "--budget",
        metavar="TIME",
        help="wall time for each problem, the final check included (default: 30s for a kernel, 5m for a model)",
    )
    add_output_flag(
        group, f"the folder for the winners (default: {_DEFAULT_FOLDER}); or also a .csv, .md or .html file"
    )
    add_model_flags(parser.add_argument_group("a whole model"))
    args, problems, options = parse(parser, argv)
    args.output, outputs = folder_and_outputs(args, args.sources)

    from tilegauge.api.tune import tune
    from tilegauge.cli.output import exit_status, note, run_workflow, save_and_show

    folder = args.output or _DEFAULT_FOLDER
    if not args.output and folder.is_dir() and any(folder.iterdir()) and not (folder / RESULT_FILE).exists():
        raise TilegaugeError(f"the folder {folder} holds other files; choose one with -o")
    options |= {"dims": dict(args.dims), "parameters": args.parameters, "tags": outputs.tags}
    result = run_workflow(
        lambda listener: tune(problems, budget=args.budget, output=folder, on_progress=listener, **options)
    )
    save_and_show(result, outputs, args.format)
    if delivered := [folder / row["folder"] for row in result.results if "folder" in row]:
        source = next(delivered[0].glob("source.mlir*")).name
        rebuild = f"cd {shlex.quote(str(delivered[0]))} && iree-compile @flags.txt {source} -o tuned.vmfb"
        note(f"Wrote {folder}. To rebuild {'a' if delivered[1:] else 'the'} winner with IREE alone: {rebuild}")
    return exit_status(result)
