"""Builds seeded random ONNX graphs, and holds each delivered folder to ONNX Runtime on inputs that its build never saw.

Each outcome is appended to a file, so a run that was stopped goes on where it was. A graph that ends wrong, crashed or
hung is shrunk, printed and saved. The exit status is 1 if there is one, or if under 90% of the graphs build.
"""

import argparse
import hashlib
import json
import os
import sys
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from fuzzing.child import Child, Crashed, Hung
from fuzzing.examiner import Examiner
from fuzzing.outcome import LEAST_BUILT, Kind, Outcome, built_share, grouped, have_passed
from fuzzing.shrinker import shrunk
from fuzzing.trial import Trial
from run import machine, results_folder
from tables import Table, markdown

from tilegauge.frontends.importer import NO_PINS
from tilegauge.frontends.onnx import importer

TESTS = Path(__file__).parents[1] / "tests"
COUNT = 2000
COLUMNS = ["Outcome", "Count"]
LONGEST_GRAPH_S = 900


@dataclass(frozen=True)
class Record:
    seed: int
    ops: str
    outcome: Outcome

    @classmethod
    def parse(cls, line):
        fields = json.loads(line)
        outcome = fields.pop("outcome")
        outcome |= {"kind": Kind(outcome["kind"]), "allowances": tuple(outcome["allowances"])}
        return cls(outcome=Outcome(**outcome), **fields)


@cache
def examiner(scratch):
    """Sets up a job's process. No time matters here, so jobs do not take turns at the CPU."""
    own = tempfile.mkdtemp(dir=scratch)
    os.environ.update(TILEGAUGE_CACHE_DIR=own, TILEGAUGE_LOCK_DIR=own, OPENBLAS_NUM_THREADS="1")
    in_own_process = importer.write_mlir

    def write_mlir(path, shapes, output, timeout_s, pins=NO_PINS):
        """A new process spends over a second on loading its libraries. Only it words a failure as users see it."""
        with suppress(Exception):
            return importer._main(path, output, shapes, pins)
        return in_own_process(path, shapes, output, timeout_s, pins)

    importer.write_mlir = write_mlir
    return Examiner()


def examine_graph(scratch, seed):
    trial = examiner(scratch).random_trial(seed)
    return Record(seed, trial.ops, examiner(scratch).examine(trial))


def shrink_graph(scratch, record, folder, most_builds):
    """Saves the shrunk graph, and returns it as text."""
    trial = examiner(scratch).random_trial(record.seed)
    trial, outcome = shrunk(examiner(scratch), trial, record.outcome, most_builds)
    trial.save(folder)
    feeds = [" ".join(f"{name}{list(x.shape)}" for name, x in feed.arrays.items()) for feed in trial.feeds]
    return "\n".join([f"{folder}: {spelled(outcome)}", trial.text(), *(f"# called with {feed}" for feed in feeds)])


def examine_module(scratch, seed):
    from fuzzing.programs import examine_program, random_program

    program = random_program(seed)
    return Record(seed, program.text(), examine_program(examiner(scratch).caller, program))


def shrink_module(scratch, record, _, most_builds):
    """Leaves out each statement that the outcome does not need, and returns the rest as text."""
    from fuzzing.programs import examine_program, random_program

    program, outcome = random_program(record.seed), record.outcome
    for statement in program.statements[:most_builds]:
        smaller = program.without(statement)
        if (own := examine_program(examiner(scratch).caller, smaller)).kind == outcome.kind:
            program, outcome = smaller, own
    return f"{record.seed}: {spelled(outcome)}\n{program.text()}"


def spelled(outcome):
    return f"{outcome.kind}{f' on `{outcome.feed}`' * bool(outcome.feed)}: {outcome.reason or outcome.note}".rstrip(
        ": "
    )


def recorded(examine, path, seeds, jobs, scratch):
    """Returns the record of each seed: those in the file, and the others as they are added to it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    lines = path.read_text().split("\n")[:-1]  # a stop may have cut the last one short
    path.write_text("".join(f"{line}\n" for line in lines))
    records = {record.seed: record for record in map(Record.parse, lines)}
    waiting, lock = [seed for seed in reversed(seeds) if seed not in records], threading.Lock()

    def work(process):
        while True:
            try:
                seed = waiting.pop()
            except IndexError:
                return process.stop()
            try:
                record = process.call(examine, scratch, seed)
            except (Crashed, Hung) as error:
                record = Record(
                    seed, "", Outcome(Kind.HUNG if isinstance(error, Hung) else Kind.CRASHED, f"build: {error}")
                )
            with lock, path.open("a") as stream:
                print(json.dumps(asdict(records.setdefault(seed, record))), file=stream)
                if record.outcome.kind != Kind.RIGHT or record.outcome.note:
                    print(f"{seed} {record.ops}: {spelled(record.outcome)[:400]}", file=sys.stderr, flush=True)

    processes = [Child(LONGEST_GRAPH_S) for _ in range(jobs)]
    try:
        with ThreadPoolExecutor(jobs) as pool:
            try:
                list(pool.map(work, processes))
            finally:
                waiting.clear()
    finally:
        for process in processes:
            process.stop()
    return [records[seed] for seed in seeds]


def rows(outcomes):
    counts = Counter(outcome.kind for outcome in outcomes)
    yield ["Graphs", f"{len(outcomes):,}"]
    yield ["built", f"{built_share(outcomes):.1%}"]
    yield from ([kind.value, f"{counts[kind]:,}"] for kind in Kind)
    yield ["built without a rewrite that failed its check", f"{sum(bool(outcome.note) for outcome in outcomes):,}"]
    yield ["Calls", f"{sum(outcome.calls for outcome in outcomes):,}"]
    allowances = Counter(reason.partition(":")[0] for outcome in outcomes for reason in outcome.allowances)
    yield from ([kind, f"{count:,}"] for kind, count in allowances.most_common())


def reasons(outcomes):
    """Yields a row for each reason why calls were not compared, or graphs were declined or unverified."""
    allowances = Counter(reason for outcome in outcomes for reason in outcome.allowances)
    yield from ([reason, f"{count:,}"] for reason, count in allowances.most_common())
    for kind in (Kind.DECLINED, Kind.UNVERIFIED):
        for reason, count in grouped(outcome.reason for outcome in outcomes if outcome.kind == kind):
            yield [f"{kind.title()}: {reason.replace('|', '/')}", f"{count:,}"]


def examined(path, seeds, jobs, most_builds, shrinks_declined=False, of_pytorch=False):
    """Returns the outcomes, and prints each find."""
    examine, shrink = (examine_module, shrink_module) if of_pytorch else (examine_graph, shrink_graph)
    with tempfile.TemporaryDirectory() as scratch, Child(LONGEST_GRAPH_S) as process:
        records = recorded(examine, path, seeds, jobs, scratch)
        for record in records:
            if record.outcome.is_find or (shrinks_declined and record.outcome.kind == Kind.DECLINED):
                folder = path.with_suffix("") / str(record.seed)
                with suppress(Crashed, Hung):  # `build` itself did, which the record says
                    print(process.call(shrink, scratch, record, folder, most_builds), file=sys.stderr, flush=True)
    return [record.outcome for record in records]


def own_file(name="random_graphs"):
    """Returns where the outcomes of this very code and these very generators are kept."""
    sources = map(Path.read_bytes, sorted((TESTS / "fuzzing").rglob("*.py")))
    return results_folder(machine()) / f"{name}_{hashlib.sha256(b''.join(sources)).hexdigest()[:8]}.jsonl"


def table_rows():
    outcomes = examined(own_file(), range(COUNT), len(os.sched_getaffinity(0)), 12)
    print(markdown(COLUMNS, reasons(outcomes)), file=sys.stderr)
    if not have_passed(outcomes):
        sys.exit(f"{markdown(COLUMNS, rows(outcomes))}\nA graph failed, or under {LEAST_BUILT:.0%} were built.")
    return rows(outcomes)


def replay(folders):
    with tempfile.TemporaryDirectory() as scratch, examiner(scratch) as own:
        outcomes = [own.examine(Trial.load(folder)) for folder in folders]
    print(*(f"{folder}: {spelled(outcome)}" for folder, outcome in zip(folders, outcomes, strict=True)), sep="\n")
    return all(outcome.kind == Kind.RIGHT for outcome in outcomes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=COUNT)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, nargs="+", help="these seeds, in place of a range")
    parser.add_argument("--pytorch", action="store_true", help="random PyTorch modules instead, which take longer")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--file", type=Path, help="of the outcomes; by default one in build/bench for this very code")
    parser.add_argument("--shrink", type=int, default=12, metavar="BUILDS", help="to spend on each find")
    parser.add_argument("--shrink-declined", action="store_true", help="shrink and save declined graphs too")
    parser.add_argument("--replay", type=Path, nargs="+", metavar="FOLDER", help="examine saved graphs instead")
    args = parser.parse_args()
    if args.replay:
        sys.exit(not replay(args.replay))
    seeds = args.seeds or range(args.first_seed, args.first_seed + args.count)
    if not seeds or args.jobs < 1:
        parser.error("--count and --jobs must be at least 1")
    path = args.file or own_file("random_modules" if args.pytorch else "random_graphs")
    outcomes = examined(path, seeds, args.jobs, args.shrink, args.shrink_declined, args.pytorch)
    print(markdown(COLUMNS, [*rows(outcomes), *reasons(outcomes)]))
    sys.exit(not have_passed(outcomes))


TABLES = {"random_graphs": Table(COLUMNS, {"graphs": table_rows})}

if __name__ == "__main__":
    main()
