"""Compiles on whichever of a cluster's workers are free."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from tilegauge.compiler.build import Binary, Build, Failure
from tilegauge.compiler.cache import BuildCache
from tilegauge.compiler.compiler import Compiler, Limit, Outcomes
from tilegauge.core.files import read_whole
from tilegauge.runtime import hostlock
from tilegauge.runtime.cluster import COMPILE, Cluster, WorkerGone
from tilegauge.runtime.worker_state import TaskContext, toolchain_here

KILLS_WORKERS = Failure("crashed", "each worker that took it on died")


def located(build: Build, context: TaskContext) -> Build:
    return build if isinstance(build.source, str) else replace(build, source=context.locate(build.source))


def files_of(builds: Sequence[Build]) -> list[Path]:
    return list({build.source for build in builds if isinstance(build.source, Path)})


def _compile(
    builds: Sequence[Build], limit_s: float, bin_dir: Path | None, context: TaskContext
) -> tuple[list[Binary | Failure], dict[Path, bytes]]:
    """Runs on a worker. Returns what became of each build, and the content of the binaries' files."""
    with TemporaryDirectory(dir=context.folder) as scratch, hostlock.busy():
        here = [located(build, context) for build in builds]
        done = Compiler(toolchain_here(bin_dir), BuildCache(Path(scratch)), "", 1).compile(here, limit_s)
        files = {path for outcome in done.values() if isinstance(outcome, Binary) for path in outcome.files}
        return [done[build] for build in here], {path: read_whole(path) for path in files}


def compile_builds(
    cluster: Cluster,
    compiler: Compiler,
    bin_dir: Path | None,
    builds: Sequence[Build],
    timeout_s: Limit,
    deadline: float,
    on_poll: Callable[[], None],
) -> Outcomes:
    """Does what `Compiler.compile` does. The binaries end up in this machine's cache."""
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
                outcomes, files = cluster.result(task)
                done |= compiler.adopt(dict(zip(tasks[task], outcomes, strict=True)), files)
            except WorkerGone:
                if tasks[task][1:]:
                    batches += [[build] for build in tasks[task]]
                else:
                    done[tasks[task][0]] = KILLS_WORKERS
    return done
