"""Compiles kernels and whole models in parallel, through the cache."""

import functools
import math
import os
import re
import time
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from concurrent import futures
from dataclasses import astuple, replace
from pathlib import Path

from tilegauge.compiler.batch import Batch
from tilegauge.compiler.build import Binary, Build, Failure, Limit, Outcomes, Poll, seconds_for
from tilegauge.compiler.cache import BuildCache
from tilegauge.compiler.companions import RunCompiler, with_companions
from tilegauge.compiler.exchange import readable_by, require_read
from tilegauge.compiler.flag_files import linked_objects, named_files_digest
from tilegauge.compiler.install import Toolchain, compile_failure, require_specs
from tilegauge.compiler.process import Child
from tilegauge.compiler.recipe import MODULE, write_recipe
from tilegauge.compiler.triton import Triton
from tilegauge.core.digest import content_digest, digest
from tilegauge.core.files import make_folder, remove_folder, write_whole
from tilegauge.core.machine import usable_memory_bytes

# Larger batches save little more, and one bad build has its whole batch compiled again.
BATCH_SIZE = 8
_PROGRESS_S = 0.05
_REVISION = 2  # of what a binary's record in the cache holds
# The compiler holds several copies of the weights while it folds constants.
_COMPILER_BYTES, _WEIGHT_COPIES = 400 << 20, 6
_LEAST_ALLOWANCE_BYTES = 3 << 30
# These flags act only after the abi phase, so builds that differ in nothing else share that phase's IR.
_LATER_FLAGS = re.compile("--iree-(preprocessing-|global-opt-|opt-const-|opt-data-tiling|dispatch-creation-|llvmcpu-)")


class Compiler:
    def __init__(self, toolchain: Toolchain, cache: BuildCache, target_identity: str, jobs: int) -> None:
        """`target_identity` says what flags such as `host` stand for, since machines may share a cache."""
        self.toolchain = toolchain
        self.jobs = jobs
        self.cache = cache
        self.triton = Triton(cache, jobs)
        self._target_identity = target_identity
        self._children: set[Child] = set()  # of every thread that compiles, since they share the jobs
        self._named_files = functools.cache(named_files_digest)  # as they are at their first use in this run

    def key(self, build: Build) -> str:
        """Returns a hash of all that changes what the build comes out as."""
        if build.stop_at == "abi":
            early_flags = tuple(flag for flag in build.flags if not _LATER_FLAGS.match(flag))
            build = Build(build.source, early_flags, stop_at="abi")
        source = [build.source] if isinstance(build.source, str) else [content_digest(build.source)]
        if isinstance(build.source, Path):
            source += map(content_digest, linked_objects(build.source, source[0]))
            if build.source.suffix.lower() == ".mlir":  # the locations of its ops hold its name
                source.append(build.source.name)
        files = self._named_files(build.flags)
        entries = [astuple(entry) for entry in build.rules]
        staging = [] if build.can_batch else [build.rewrites, build.stop_at]
        if build.rounded_weights:
            staging.append(content_digest(build.rounded_weights))
        if build.overhead_launches or build.times_dispatches:
            staging += [str(build.overhead_launches), str(build.times_dispatches)]
        staging += ["only run"] * build.is_only_run
        identities = _REVISION, self.toolchain.identity, self._target_identity
        return digest(*identities, source, build.all_flags, files, entries, build.function, *staging)

    def jobs_for(self, build: Build) -> int:
        """Returns how many builds of this size may be compiled at once. Memory limits that for a large model."""
        if isinstance(build.source, str):
            return self.jobs
        source_bytes, memory_bytes = build.source.stat().st_size, usable_memory_bytes()
        allowance = min(memory_bytes, max(_LEAST_ALLOWANCE_BYTES, memory_bytes // 8))
        # Builds that are compiled together are then loaded together, and each packs the weights of a parameter file.
        packed_bytes = build.weights.stat().st_size if build.weights and build.weights.exists() else 0
        return max(1, min(self.jobs, allowance // (_COMPILER_BYTES + _WEIGHT_COPIES * source_bytes + packed_bytes)))

    def compile(
        self,
        builds: Sequence[Build],
        timeout_s: Limit,
        deadline: float = math.inf,
        on_poll: Poll = lambda: None,
        run: RunCompiler | None = None,
    ) -> Outcomes:
        """Compiles the builds in order. Those not finished when the monotonic clock reaches `deadline` are left out.

        `timeout_s` is for one run of the compiler, and may depend on the builds in it. `run` takes the place of
        this machine's IREE.
        """
        if any(build.rules or build.rewrites or build.delivery for build in builds):
            require_specs(self.toolchain)
        linked = self.triton.linked(builds, seconds_for(timeout_s, builds), deadline, on_poll)
        readable = {build: self._readable(own) if isinstance(own, Build) else own for build, own in linked.items()}
        run = run or functools.partial(self.run, deadline=deadline, on_poll=on_poll)
        return with_companions(readable, timeout_s, run)

    def _readable(self, build: Build) -> Build:
        if isinstance(build.source, str):
            return build
        return replace(build, source=readable_by(self.toolchain, build.source, self.cache.root))

    def run(
        self, builds: Sequence[Build], timeout_s: Limit, deadline: float = math.inf, on_poll: Poll = lambda: None
    ) -> Outcomes:
        """Runs IREE on builds whose Triton kernels are in place, and makes no companions."""
        done = self.cached(builds)
        waiting = deque(self.batches([build for build in dict.fromkeys(builds) if build not in done]))
        if not waiting:
            return done
        jobs = min(self.jobs_for(members[0]) for members in waiting)
        running: dict[Child, Batch] = {}
        with self.cache.scratch() as scratch:
            try:
                while (waiting or running) and time.monotonic() < deadline:
                    while waiting and not (running and len(self._children) >= jobs):
                        members = waiting.popleft()
                        batch = Batch(members, make_folder(scratch / os.urandom(4).hex()), self._abi_of(members[0]))
                        command = [self.toolchain.compiler, *batch.arguments()]
                        if self.toolchain.is_too_old:  # it leaves out the kernels' names with the symbols
                            command.append("--iree-llvmcpu-debug-symbols=true")
                        child = Child(command, seconds_for(timeout_s, members), batch.working_folder)
                        running[child] = batch
                        self._children.add(child)
                        child.ended.add_done_callback(lambda ended: self._children.discard(ended.result()))
                    ended, _ = futures.wait([child.ended for child in running], _PROGRESS_S, futures.FIRST_COMPLETED)
                    on_poll()
                    for child in (future.result() for future in ended):
                        batch = running.pop(child)
                        if (failure := compile_failure(child)) is None:
                            done |= self._keep(batch.outcomes(child.elapsed_s))
                        elif len(batch.builds) == 1:
                            if isinstance(source := batch.builds[0].source, str):
                                require_read(self.toolchain, source)
                            done[batch.builds[0]] = batch.explained(failure, child.program, child.timeout_s)
                        else:
                            waiting.extend(_split(batch.builds, child.timed_out))
            finally:
                for child in running:
                    child.stop()
        return done

    def cached(self, builds: Sequence[Build]) -> Outcomes:
        found = {build: self.cache.find(self.key(build)) for build in builds if not build.delivery}
        return {build: self._claimed(build, binary) for build, binary in found.items() if binary}

    def batches(self, builds: Sequence[Build]) -> list[Sequence[Build]]:
        """Divides the builds among runs of the compiler."""
        groups: dict[object, list[Build]] = defaultdict(list)
        for build in builds:
            # Vulkan makes all of a module's pipelines as it loads, so one that a driver refuses would fail the others.
            shares = build.can_batch and "--iree-hal-target-device=vulkan" not in build.flags
            groups[(build.flags, build.launches, build.is_only_run) if shares else build].append(build)
        batches: list[Sequence[Build]] = []
        for group in groups.values():
            # As many batches as keep every job busy to the end.
            count = min(len(group), self.jobs * math.ceil(len(group) / (self.jobs * BATCH_SIZE)))
            batches += [group[start::count] for start in range(count)]
        return batches

    def adopt(self, outcomes: Outcomes, files: Mapping[Path, bytes]) -> Outcomes:
        """Keeps what another machine compiled in one run. `files` are the binaries' files, by their paths there."""
        with self.cache.scratch() as scratch:
            here = {path: scratch / path.name for path in files}
            for path, content in files.items():
                write_whole(here[path], content)
            moved = {b: o.moved(here) if isinstance(o, Binary) else o for b, o in outcomes.items()}
            return self._keep(moved)

    def discard(self, binary: Binary) -> None:
        """Frees the disk of a model's module, which is as large as its weights. Its IR can still be read."""
        if binary.folder:
            remove_folder(binary.folder)
        self.cache.release(binary)

    def _abi_of(self, build: Build) -> Binary | None:
        """Returns the build's source as an earlier build left it at the abi phase, if there was one."""
        if build.can_batch or build.delivery:
            return None
        return self.cache.find(self.key(replace(build, stop_at="abi")))

    def _keep(self, outcomes: Outcomes) -> Outcomes:
        """Moves the files of one run's binaries to where they will last: the cache, or a delivery's folder."""
        places: dict[Path, Path] = {}
        kept = dict(outcomes)
        for build, binary in outcomes.items():
            if isinstance(binary, Failure):
                continue
            folder = None
            if build.delivery:
                folder = self.cache.new_folder()
                write_recipe(build, folder, link=True)
                places[binary.path] = binary.path.replace(folder / MODULE)
            for path in set(binary.files) - set(places):
                places[path] = self.cache.adopt(path)
            binary = replace(binary.moved(places), folder=folder, claim=None)
            if not build.delivery:
                self.cache.record(self.key(build), binary)
            kept[build] = self._claimed(build, binary)
        return kept

    def _claimed(self, build: Build, binary: Binary) -> Binary:
        return binary if build.can_batch or build.delivery else self.cache.claim(self.key(build), binary)


def _split(builds: Sequence[Build], timed_out: bool) -> list[Sequence[Build]]:
    """Halves a batch that failed, to find the build at fault. A hang would cost its time limit at every halving."""
    size = 1 if timed_out else math.ceil(len(builds) / 2)
    return [builds[start : start + size] for start in range(0, len(builds), size)]
