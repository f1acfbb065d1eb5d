"""tilegauge tune"""

import shlex
import sys
import time
from functools import partial
from pathlib import Path

from tilegauge.api.options import TuneOptions
from tilegauge.cli.arguments import OPERANDS, add_problem_flags, problems_of
from tilegauge.cli.flags import MODELS, add_max_error_flag, add_model_flags, add_output_flag, options_of
from tilegauge.cli.notes import note
from tilegauge.cli.parser import Parser
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import FORMATS, RESULT_FILE, make_folder

_DEFAULT_FOLDER = Path("tuned")
_COMMON = ("--budget", "--output", "--case", "--max-error", "--dim", "--peer", "--threads", "--target")


def main(argv: list[str]) -> int:
    # Until now the process has only loaded Python and this package, so its CPU time is its age.
    started = time.monotonic() - (time.process_time() if sys.argv[1:] == ["tune", *argv] else 0)
    description = "Searches for the fastest build of each kernel or model, checks it, and writes it to a folder."
    parser = Parser("tune", OPERANDS, description, common=_COMMON)
    add = parser.group("tune")
    help = "the most wall time for each problem; a search may end sooner (default: 30s for a kernel, 5m for a model)"
    add("--budget", metavar="TIME", help=help)
    add("-v", "--verbose", action="store_true", help="also show where the tuning time went")
    add_output_flag(add, f"the folder for the winners (default: {_DEFAULT_FOLDER}); or also a .csv, .md or .html file")
    add = parser.group("a whole model")
    add_model_flags(add)
    add_max_error_flag(add)
    add_problem_flags(parser, MODELS)
    args = parser.parse(argv)
    problems = problems_of(parser, args)

    from tilegauge.api.tune import tune
    from tilegauge.cli.output import ResultFiles, print_text, run_workflow
    from tilegauge.compiler.recipe import WEIGHTS_FILE, WEIGHTS_SCOPE, reads_weights_file
    from tilegauge.report.text import time_spent_text

    # -o names both the folder for the winners and the result files, which may lie inside it.
    files = [path for path in args.output if path.suffix.lower() in FORMATS and not path.is_dir()]
    folders = list({path.resolve(): path for path in args.output if path not in files}.values())
    if len(folders) > 1:
        parser.error(f"-o names two folders, {folders[0]} and {folders[1]}; the winners go to one")
    chosen = folders[0] if folders else None
    if chosen and any(path.parent == chosen for path in files):
        make_folder(chosen)
    folder = chosen or _DEFAULT_FOLDER
    args.output = [path for path in files if path.resolve() != (folder / RESULT_FILE).resolve()]  # the folder's own
    outputs = ResultFiles(args, args.sources)
    options = options_of(args, TuneOptions) | {"tags": outputs.tags}
    if not chosen and folder.is_dir() and any(folder.iterdir()) and not (folder / RESULT_FILE).exists():
        raise TilegaugeError(f"the folder {folder} holds other files; choose one with -o")
    work = partial(tune, problems, budget=args.budget, output=folder, filter=args.filter, started=started, **options)
    result = run_workflow(work)
    for row in result.results:
        if args.verbose and row.get("time_spent"):
            print_text(time_spent_text(row), stderr=True)
    status = outputs.finish(result)
    if delivered := [folder / row["folder"] for row in result.results if "folder" in row]:
        source = next(delivered[0].glob("source.mlir*")).name
        rebuild = f"cd {shlex.quote(str(delivered[0]))} && iree-compile @flags.txt {source} -o tuned.vmfb"
        note(f"Wrote {folder}. To rebuild {'a' if len(delivered) > 1 else 'the'} winner with IREE alone:", rebuild)
    for path in filter(reads_weights_file, delivered):
        note(f"The module in {path} needs --parameters={WEIGHTS_SCOPE}={shlex.quote(str(path / WEIGHTS_FILE))}")
    return status
