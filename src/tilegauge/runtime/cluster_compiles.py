"""Compiles on whichever of a cluster's workers are free."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from tilegauge.compiler.build import Binary, Build, Failure
from tilegauge.compiler.cache import BuildCache
from tilegauge.compiler.compiler import Compiler, Limit
from tilegauge.compiler.phases import Phases, compile_folders
from tilegauge.compiler.recipe import MODULE
from tilegauge.core.files import read_whole, write_whole
from tilegauge.runtime import hostlock
from tilegauge.runtime.cluster import COMPILE, Cluster, WorkerGone
from tilegauge.runtime.worker_state import TaskContext, toolchain_here

KILLS_WORKERS = Failure("crashed", "each worker that took it on died")
Outcomes = list[Binary | Failure]


def located(build: Build, visit: TaskContext) -> Build:
    return build if isinstance(build.source, str) else replace(build, source=visit.locate(build.source))


def files_of(builds: Sequence[Build]) -> list[Path]:
    return list({build.source for build in builds if isinstance(build.source, Path)})


def _compile(
    builds: Sequence[Build], limit_s: float, bin_dir: Path | None, visit: TaskContext
) -> tuple[Outcomes, dict[Path, bytes]]:
    with TemporaryDirectory(dir=visit.station.shelf.folder) as scratch, hostlock.busy():
        here = [located(build, visit) for build in builds]
        done = Compiler(toolchain_here(bin_dir), BuildCache(Path(scratch)), "", 1).compile(here, limit_s)
        modules = {outcome.path for outcome in done.values() if isinstance(outcome, Binary)}
        return [done[build] for build in here], {path: read_whole(path) for path in modules}


def compile_builds(
    cluster: Cluster,
    compiler: Compiler,
    bin_dir: Path | None,
    builds: Sequence[Build],
    timeout_s: Limit,
    deadline: float,
    on_poll: Callable[[], None],
) -> dict[Build, Binary | Failure]:
    done = compiler.cached(builds)
    batches = compiler.batches([build for build in dict.fromkeys(builds) if build not in done])
    while batches:
        tasks = {}
        for batch in batches:
            action = partial(_compile, batch, timeout_s(batch) if callable(timeout_s) else timeout_s, bin_dir)
            tasks[cluster.submit(action, COMPILE, files_of(batch))] = batch
        batches = []
        for task in cluster.finished(tasks, deadline, on_poll):
            try:
                outcomes, modules = cluster.result(task)
                done |= compiler.adopt(dict(zip(tasks[task], outcomes, strict=True)), modules)
            except WorkerGone:
                if tasks[task][1:]:
                    batches += [[build] for build in tasks[task]]
                else:
                    done[tasks[task][0]] = KILLS_WORKERS
    return done


def _compile_folder(
    files: Mapping[str, Path], arguments: Sequence[str], timeout_s: float, bin_dir: Path | None, visit: TaskContext
) -> tuple[Phases | Failure, bytes]:
    with TemporaryDirectory(dir=visit.station.shelf.folder) as scratch, hostlock.busy():
        folder = Path(scratch)
        for name, path in files.items():
            (folder / name).hardlink_to(visit.locate(path))
        outcome = compile_folders(toolchain_here(bin_dir), {folder: arguments}, 1, timeout_s, math.inf, lambda: None)[
            folder
        ]
        return outcome, read_whole(folder / MODULE) if isinstance(outcome, Phases) else b""


def compile_models(
    cluster: Cluster,
    bin_dir: Path | None,
    arguments: Mapping[Path, Sequence[str]],
    timeout_s: float,
    deadline: float,
    on_poll: Callable[[], None],
) -> dict[Path, Phases | Failure]:
    tasks, done = {}, dict[Path, Phases | Failure]()
    for folder, given in arguments.items():
        files = {path.name: path.resolve() for path in folder.iterdir()}
        action = partial(_compile_folder, files, given, timeout_s, bin_dir)
        tasks[cluster.submit(action, COMPILE, list(files.values()))] = folder
    for task in cluster.finished(tasks, deadline, on_poll):
        try:
            done[tasks[task]], module = cluster.result(task)
            write_whole(tasks[task] / MODULE, module)
        except WorkerGone:
            done[tasks[task]] = KILLS_WORKERS
    return done
