"""Measures the tables of docs/performance.md, and writes each there with the CPU that it ran on.

Each finished part is kept in build/bench, so a run that was stopped goes on where it was, as long as the code and the
CPU are the same. With --against, nothing is written: each part alternates with another commit's tilegauge.
"""

import argparse
import hashlib
import importlib
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from tables import RUN, markdown

ROOT = Path(__file__).resolve().parents[1]
PAGE, RESULTS = ROOT / "docs/performance.md", ROOT / "build/bench"
# Each table's module, which has it in `TABLES`. Importing one takes seconds, and may set the threads of a library.
MODULES = {
    "models": "models",
    "other_models": "models",
    "without_vnni": "models",
    "seconds": "models",
    "budgets": "models",
    "published": "published",
    "frameworks": "frameworks",
    "transformers": "from_transformers",
    "encoders": "lengths",
    "decoders": "lengths",
    "precisions": "precisions",
    "precisions_avx2": "precisions",
    "precisions_decoding": "precisions",
    "layers": "layers",
    "kernels": "kernels",
    "calls": "calls",
    "scaling": "scaling",
    "workgroups": "scaling",
    "random_graphs": "differential",
    "node_tests": "node_tests",
    "wrong_node": "wrong_node",
    "reducing": "reducing",
    "bisection": "bisection",
    "serving": "serving",
    "kills": "kills",
    "overheads": "overheads",
    "cluster": "cluster",
    "profiles": "profiles",
    "causes": "cause_finding",
    "causes_time": "cause_finding",
    "comparisons": "comparisons",
    "pages": "pages",
    "captures": "captures",
    "capture_csv": "captures",
    "traces": "captures",
}


def git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout


def machine():
    """Names the CPU as LLVM does too, since a virtual machine's own name says little."""
    command = [sys.executable, "-m", "tilegauge", "bench", "matmul", "--m=1", "--n=1", "--k=1", "--compile-only"]
    facts = json.loads(subprocess.run([*command, "--format=json"], check=True, capture_output=True).stdout)["machine"]
    return f"{facts['cpu']} ({facts['arch']}), IREE {facts['iree_compiler']}"


def results_folder(host):
    """Returns the folder of what has been measured with this very code on this CPU."""
    files = sorted(path for folder in ("src", "benchmarks") for path in (ROOT / folder).rglob("*.py"))
    return RESULTS / hashlib.sha256(b"".join([host.encode(), *map(Path.read_bytes, files)])).hexdigest()[:12]


def source_of(commit):
    """Returns a folder from which Python imports that commit's tilegauge."""
    folder = RESULTS / "commits" / commit
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-x"], input=git("archive", commit, "src"), cwd=folder, check=True)
    return folder / "src"


def kept(path, measure, fresh):
    """Returns the rows that the file holds, or else measures and stores them."""
    if fresh or not path.exists():
        rows = list(measure())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".partial").write_text(json.dumps(rows))
        path.with_suffix(".partial").replace(path)
    return json.loads(path.read_text())


def with_table(page, name, text):
    """Returns the page with new text between the table's two comments."""
    place = re.compile(rf"(?<=<!-- table: {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    if not place.search(page):
        sys.exit(f"{PAGE.name} has no place for the table {name}")
    return place.sub(lambda _: f"{text}\n", page, count=1)


def measure(name, table, parts, args):
    host, rows = machine(), []
    folder, is_untuned = results_folder(host), args.untuned and table.has_untuned_form
    RUN.deliveries, RUN.verb = RESULTS / "deliveries" / folder.name, "build" if is_untuned else "tune"
    for old in RUN.deliveries.parent.glob("*"):  # they are as large as the models
        if args.fresh or old != RUN.deliveries:
            shutil.rmtree(old)
    for part in parts:
        print(f"{name}: {part}", file=sys.stderr, flush=True)
        rows += kept(folder / f"{name}{', untuned' * is_untuned}" / f"{part}.json", table.parts[part], args.fresh)
    is_whole = parts == list(table.parts)
    totals = list(table.totals(rows)) if is_whole else []
    footer = f"{host}{'; first builds' * is_untuned}."
    print(f"{markdown(table.columns, rows + totals)}\n\n{footer}\n", flush=True)
    if is_whole:
        shown = markdown(table.columns, totals if table.is_summarized else rows + totals)
        PAGE.write_text(with_table(PAGE.read_text(), name, f"{shown}\n\n{footer}"))


def against_commit(name, table, parts, args):
    commit = git("rev-parse", "--short", "--verify", "--end-of-options", f"{args.against}^{{commit}}").decode().strip()
    sources, host, rows = {"now": ROOT / "src", commit: source_of(commit)}, machine(), []
    folder = results_folder(host) / f"{name} against {commit}{', untuned' * args.untuned}"
    for number, part in enumerate(parts):
        print(f"{name}: {part}", file=sys.stderr, flush=True)
        if table.workloads:
            verb = "build" if args.untuned else "tune"
            other = sources[commit].parent / host / name / f"{part}.{verb}.vmfb"
            work = partial(module_rows, part, table.workloads[part], verb, sources[commit], other)
        else:
            order = list(sources.items())[:: -1 if number % 2 else 1]
            work = partial(side_rows, name, part, order)
        rows += kept(folder / f"{part}.json", work, args.fresh)
    columns = ["Commit", f"{table.columns[0]}:", *table.columns[1:]]
    if table.workloads:
        columns = ["Model", "Now, ms", f"{commit}, ms", f"Of {commit}'s speed"]
        rows.append(["geometric mean", "", "", f"{statistics.geometric_mean(float(row[-1]) for row in rows):.3f}"])
    print(f"{markdown(columns, rows)}\n\n{host}.\n", flush=True)


def module_rows(part, workload, verb, source, other):
    """Has each commit deliver a module, and times both in alternation. That of `source` stays as `other`."""
    from tuning_run import against, keep_module

    work = workload()
    with tempfile.TemporaryDirectory() as scratch:
        ours = keep_module(work, verb, ROOT / "src", Path(scratch, "ours.vmfb"))
        now_s, then_s, ratio = against(work, ours, keep_module(work, verb, source, other))
    yield [part, f"{1e3 * now_s:.2f}", f"{1e3 * then_s:.2f}", f"{ratio:.3f}"]


def side_rows(name, part, sources):
    """Measures the part with one commit's tilegauge, and at once with the other's."""
    for label, source in sources:
        command = [sys.executable, __file__, name, "--part", part, "--rows"]
        printed = subprocess.check_output(command, env={**os.environ, "PYTHONPATH": str(source)})
        yield from ([label, *row] for row in json.loads(printed.splitlines()[-1]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"{', '.join(MODULES)}; by default all")
    parser.add_argument("--part", action="append", help="only this part of a table, such as one network")
    parser.add_argument("--fresh", action="store_true", help="measure again what is kept")
    parser.add_argument("--against", metavar="COMMIT")
    parser.add_argument("--untuned", action="store_true", help="time what `build` delivers, in the tables of speed")
    parser.add_argument("--rows", action="store_true", help=argparse.SUPPRESS)  # prints one part's, as JSON
    args = parser.parse_args()
    if unknown := [name for name in args.tables if name not in MODULES]:
        parser.error(f"there is no table {unknown[0]}; there are {', '.join(MODULES)}")
    os.chdir(ROOT)
    for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(variable, None)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if len(args.tables) != 1:
        if args.part:
            parser.error("--part needs one table")
        # Each table has a process of its own, so that no library of an earlier one keeps threads or memory.
        options = ["--fresh"] * args.fresh + ["--untuned"] * args.untuned
        options += [f"--against={args.against}"] if args.against else []
        failed = [
            name for name in args.tables or MODULES if subprocess.call([sys.executable, __file__, name, *options])
        ]
        sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
    (name,) = args.tables
    table = importlib.import_module(MODULES[name]).TABLES[name]
    parts = args.part or list(table.parts)
    if unknown := [part for part in parts if part not in table.parts]:
        parser.error(f"{name} has no part {unknown[0]}; it has: {'; '.join(table.parts)}")
    if args.rows:
        print(json.dumps(list(table.parts[parts[0]]())))
    else:
        (against_commit if args.against else measure)(name, table, parts, args)


if __name__ == "__main__":
    main()
