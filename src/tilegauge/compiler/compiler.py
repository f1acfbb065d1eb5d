"""Compiles builds in parallel, through the cache."""

from __future__ import annotations

import math
import os
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, replace
from pathlib import Path

from tilegauge.compiler.batch import Batch
from tilegauge.compiler.build import Binary, Build, Failure
from tilegauge.compiler.cache import BuildCache
from tilegauge.compiler.install import Toolchain, compile_failure
from tilegauge.compiler.process import POLL_S, Child
from tilegauge.compiler.repeats import launch_flags
from tilegauge.core.digest import digest, file_digest
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import make_folder, write_whole

# Larger batches save little more, and one bad build has its whole batch compiled again.
BATCH_SIZE = 8
Limit = float | Callable[[Sequence[Build]], float]  # in seconds


class Compiler:
    def __init__(self, toolchain: Toolchain, cache: BuildCache, target_identity: str, jobs: int) -> None:
        """`target_identity` says what flags such as `host` stand for, since machines may share a cache."""
        self.toolchain = toolchain
        self.jobs = jobs
        self._cache = cache
        self._target_identity = target_identity

    def key(self, build: Build) -> str:
        source = build.source if isinstance(build.source, str) else file_digest(build.source)
        named = [flag.partition("=")[2] if "=" in flag else flag.removeprefix("@") for flag in build.flags]
        files = [file_digest(Path(name)) for name in named if os.path.isfile(name)]
        rules = [astuple(rule) for rule in build.rules]
        flags = [*build.flags, *launch_flags(build)]
        return digest(self.toolchain.identity, self._target_identity, source, flags, files, rules, build.function)

    def cached(self, builds: Sequence[Build]) -> dict[Build, Binary | Failure]:
        return {build: binary for build in builds if (binary := self._cache.find(self.key(build)))}

    def adopt(
        self, outcomes: Mapping[Build, Binary | Failure], modules: Mapping[Path, bytes]
    ) -> dict[Build, Binary | Failure]:
        """Takes what another machine compiled into the cache. `modules` are by their paths there."""
        here = {}
        with self._cache.scratch() as scratch:
            for path, content in modules.items():
                write_whole(scratch / path.name, content)
                here[path] = self._cache.adopt(scratch / path.name)
        return self._recorded(
            {b: replace(o, path=here[o.path]) if isinstance(o, Binary) else o for b, o in outcomes.items()}
        )

    def compile(
        self,
        builds: Sequence[Build],
        timeout_s: Limit,
        deadline: float = math.inf,
        on_poll: Callable[[], None] = lambda: None,
    ) -> dict[Build, Binary | Failure]:
        """Builds that are not finished when the monotonic clock reaches `deadline` are left out.

        `timeout_s` is for one run of the compiler, and may depend on the builds in it.
        """
        done = self.cached(builds)
        waiting = deque(self.batches([build for build in dict.fromkeys(builds) if build not in done]))
        if not waiting:
            return done
        running: dict[Child, tuple[list[Build], Batch]] = {}
        with self._cache.scratch() as scratch:
            try:
                while (waiting or running) and time.monotonic() < deadline:
                    while waiting and len(running) < self.jobs:
                        members = waiting.popleft()
                        batch = Batch(members, make_folder(scratch / os.urandom(4).hex()))
                        limit_s = timeout_s(members) if callable(timeout_s) else timeout_s
                        running[Child([self.toolchain.compiler, *batch.arguments()], limit_s)] = members, batch
                    time.sleep(POLL_S)
                    on_poll()
                    for child in [child for child in running if child.finished()]:
                        members, batch = running.pop(child)
                        if (failure := compile_failure(child)) is None:
                            done |= self._keep(members, batch)
                        elif len(members) == 1:
                            done[members[0]] = failure
                        else:
                            # A hang would cost its time limit again at every halving.
                            size = 1 if child.timed_out else math.ceil(len(members) / 2)
                            waiting.extend(members[start : start + size] for start in range(0, len(members), size))
            finally:
                for child in running:
                    child.stop()
        return done

    def batches(self, builds: Sequence[Build]) -> list[list[Build]]:
        groups: dict[object, list[Build]] = defaultdict(list)
        for build in builds:
            groups[(build.flags, build.launches) if isinstance(build.source, str) else build].append(build)
        batches = []
        for group in groups.values():
            # As many batches as keep every job busy to the end.
            count = min(len(group), self.jobs * math.ceil(len(group) / (self.jobs * BATCH_SIZE)))
            batches += [group[start::count] for start in range(count)]
        return batches

    def _keep(self, members: Sequence[Build], batch: Batch) -> dict[Build, Binary | Failure]:
        if not batch.module.is_file():
            raise TilegaugeError("the compiler wrote no module; check the extra compiler flags")
        return self._recorded(dict(zip(members, batch.outcomes(self._cache.adopt(batch.module)), strict=True)))

    def _recorded(self, outcomes: dict[Build, Binary | Failure]) -> dict[Build, Binary | Failure]:
        for build, outcome in outcomes.items():
            if isinstance(outcome, Binary):
                self._cache.record(self.key(build), outcome)
        return outcomes
