"""Kills `tune`, `build`, `extract` and `bench --append` at random moments, and then runs the same command again.

Each run starts from an earlier run's output, to which the user has added files, or from none. Half of the moments lie
anywhere in the run. The others come within milliseconds of its first change to the output, so they hit the writing.
"""

import csv
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial

from tables import Table, in_scratch

from tilegauge.core.digest import file_digest
from tilegauge.core.files import make_folder

KILLS = 50  # of each verb
AT_ONCE = 2
MODEL = """
func.func @main(%a: tensor<8x16xf32>, %b: tensor<16x8xf32>, %c: tensor<8x8xf32>) -> tensor<8x8xf32> {
  %0 = linalg.matmul ins(%a, %b : tensor<8x16xf32>, tensor<16x8xf32>) outs(%c : tensor<8x8xf32>) -> tensor<8x8xf32>
  return %0 : tensor<8x8xf32>
}
"""
SIZES = ["4", "5", "6"]
# Each verb's arguments, and the folder that it fills.
COMMANDS = {
    "tune": ("tune matmul --m 8 --n 8 --k 8 --name net --budget 3s -o work/out", "out/net"),
    "build": ("build net.mlir -o work/out", "out/net"),
    "extract": ("extract net.mlir -o work/out", "out"),
    "bench": (f"bench matmul --m {','.join(SIZES)} --n 4 --k 4 -o work/log.csv --append --format json", "."),
}
OTHER_PROBLEM = "tune matmul --m 4 --n 4 --k 4 --name other --budget 0.2s -o work/out"
WRITING_S = 0.004  # about as long as it takes to write a small folder


def start(line, root):
    command = [sys.executable, "-m", "tilegauge", *line.split(), "--cache-dir", "cache", "-j", "1"]
    own = {**os.environ, "TILEGAUGE_LOCK_DIR": str(root / "locks")}  # no time matters here, so no run waits for another
    with open(root / "printed", "w") as out, open(root / "errors", "w") as errors:
        # A shell has its background jobs ignore Ctrl-C.
        hear = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        return subprocess.Popen(
            command, cwd=root, env=own, stdout=out, stderr=errors, start_new_session=True, preexec_fn=hear
        )


def run(line, root):
    """Returns the seconds that it took."""
    began = time.monotonic()
    assert start(line, root).wait(300) == 0, f"{line}: {(root / 'errors').read_text()}"
    return time.monotonic() - began


def state_of(work):
    """Returns each entry's name and inode, but that of `out`, which is made before the work."""
    state = set()
    for parent, _, _ in os.walk(work):
        with suppress(FileNotFoundError):
            state |= {(entry.name, entry.inode()) for entry in os.scandir(parent) if entry.name != "out"}
    return state


def kill(line, root, number, delay_s, when_writing):
    """Returns whether the signal came while the verb was running. Ctrl-C goes to its children too, as in a terminal."""
    before = state_of(root / "work")
    process = start(line, root)
    while when_writing and process.poll() is None and state_of(root / "work") == before:
        time.sleep(0.0005)
    time.sleep(delay_s)
    if is_running := process.poll() is None:
        (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
    process.wait(300)
    return is_running


def digests(folder):
    return {path.name: file_digest(path) for path in folder.glob("[!.]*") if path.is_file()}


def log_rows(work):
    if not (work / "log.csv").exists():
        return []
    with open(work / "log.csv", newline="") as stream:
        return list(csv.DictReader(stream))


def has_printed_all(root):
    """A sweep that has printed its whole result is over, so the same command may then measure it anew."""
    try:
        return not json.loads((root / "printed").read_text())["interrupted"]
    except ValueError:
        return False


def check_kept(verb, earlier, work):
    """What holds at every moment: the user's files, the earlier rows and a whole folder are there."""
    folder = COMMANDS[verb][1]
    old, new = digests(earlier / folder), digests(work / folder)
    assert old.keys() <= new.keys(), f"{old.keys() - new.keys()} are lost"
    assert all(old[name] == new[name] for name in old if name.startswith("mine")), "a file of the user's has changed"
    assert digests(earlier / "out/other") == digests(work / "out/other"), "another problem's folder has changed"
    rows = log_rows(earlier)
    assert [{key: row[key] for key in own} for own, row in zip(rows, log_rows(work), strict=False)] == rows
    assert len(log_rows(work)) >= len(rows), "rows are lost"
    if verb in ("tune", "build") and old:
        listed = {row["name"]: row for row in json.loads((work / "out/result.json").read_text())["results"]}
        assert "other" in listed, "another problem's row is lost"
        assert {new[name] for name in new if not name.startswith("mine")} <= set(listed["net"]["file_digests"])


def check_finished(verb, earlier, whole, work, was_over):
    """What holds after the same command: all of a run's output is there once, and nothing else."""
    check_kept(verb, earlier, work)
    assert not list(work.rglob("*.partial")), "a part of a file is left"
    folder = COMMANDS[verb][1]
    assert {name for name in digests(whole / folder) if not name.startswith("mine")} <= digests(work / folder).keys()
    if verb == "bench":
        added = Counter(row["m"] for row in log_rows(work)[len(log_rows(earlier)) :])
        assert added == Counter(SIZES) or (was_over and added == Counter(SIZES * 2)), f"the rows added are {added}"
    elif verb != "extract":
        result = json.loads((work / "out/result.json").read_text())
        (row,) = [row for row in result["results"] if row["name"] == "net"]
        assert not result["interrupted"] and row["status"] in ("ok", "unverified")
        assert set(row["file_digests"]) <= set(digests(work / folder).values())


def survived(verb, kills, seed, root):
    """Returns the count of kills, by their signal and whether they waited for the writing. A fault is an assertion."""
    line, folder = COMMANDS[verb]
    work, whole, empty, choices = root / "work", root / "whole", root / "empty", random.Random(f"{verb} {seed}")
    (root / "net.mlir").write_text(MODEL)
    work.mkdir()
    (root / "locks").mkdir()
    empty.mkdir()
    if verb in ("tune", "build"):
        run(OTHER_PROBLEM, root)
    run(line, root)
    run_s = run(line, root)
    (work / folder / "mine.txt").write_text("the user's notes")
    shutil.copytree(work, whole)
    hits = Counter()
    while hits.total() < kills:
        earlier = choices.choice([whole, whole, empty])
        shutil.rmtree(work)
        shutil.copytree(earlier, work)
        number, when_writing = (signal.SIGKILL, signal.SIGINT)[hits.total() // 2 % 2], hits.total() % 2 == 0
        delay_s = choices.uniform(0, WRITING_S if when_writing else run_s)
        if not kill(line, root, number, delay_s, when_writing):
            run_s *= 0.9
            continue
        hits[number, when_writing] += 1
        was_over = verb == "bench" and has_printed_all(root)
        check_kept(verb, earlier, work)
        run(line, root)
        check_finished(verb, earlier, whole, work, was_over)
    return hits


def rows(verb, scratch):
    roots = [make_folder(scratch / str(seed)) for seed in range(AT_ONCE)]
    with ProcessPoolExecutor(AT_ONCE) as pool:
        hits = sum(pool.map(partial(survived, verb, KILLS // AT_ONCE), range(AT_ONCE), roots), Counter())
    by_signal = [hits[number, True] + hits[number, False] for number in (signal.SIGKILL, signal.SIGINT)]
    while_writing = sum(count for (_, when_writing), count in hits.items() if when_writing)
    yield [f"`{verb}{' --append' * (verb == 'bench')}`", *map(str, [*by_signal, while_writing, hits.total()])]


COLUMNS = ["Verb", "SIGKILL", "Ctrl-C", "As it wrote", "Nothing lost or twice"]
TABLES = {"kills": Table(COLUMNS, {verb: partial(in_scratch, rows, verb) for verb in COMMANDS})}
