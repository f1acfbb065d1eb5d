"""One run of the compiler: the files and flags that go in, and the binaries that come out.

Generated builds share a run and a module, since half of a small compile is start-up.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import get_args

from tilegauge.compiler.build import PACK_AT_LOAD_FLAG, Binary, Build, Failure, Phase
from tilegauge.compiler.culprit import error_places, fails_alone, located
from tilegauge.compiler.gpu_code import dump_flags, read_kernels
from tilegauge.compiler.recipe import MODULE, ROUNDED_SCOPE, SPEC_FILE, import_flags, write_recipe
from tilegauge.compiler.rewrites import REWRITE_FLAG
from tilegauge.compiler.spec import dropped_entries, spec_flag, spec_option, spec_text
from tilegauge.core.digest import content_digest, digest
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import write_whole
from tilegauge.ir.marks import REWRITES_FILE, SHARED_PREFIX, STEP_ATTRIBUTE
from tilegauge.ir.ops import WITHOUT_WEIGHTS, Op, UnreadableIr
from tilegauge.ir.reading.dispatch import dispatch_calls, read_dispatches
from tilegauge.ir.reading.dumps import parse_dump

# None of these changes a dispatch's code. They save time, and keep scratch paths out of the module.
# `--verify=false` would save more, but it turns some of IREE's compile errors into wrong code.
_QUICK_FLAGS = ("--iree-llvmcpu-debug-symbols=false", "--iree-vm-bytecode-module-strip-source-map")
_DROPPED = Failure("compile_failed", "IREE dropped the configuration, and used its own")


class Batch:
    """Builds that can share a module and have equal flags, or one build of any other kind."""

    def __init__(self, builds: Sequence[Build], folder: Path, abi: Binary | None = None) -> None:
        """`abi` is the one build's source as compiled to that phase, if the compile is to resume from there."""
        self.builds, self._folder, self._abi = builds, folder, abi
        self._named = [_renamed(build, f"build{i}") for i, build in enumerate(builds)] if builds[1:] else builds
        suffix = ".mlirbc" if builds[0].stop_at else ".vmfb"
        self._module = folder / (MODULE if builds[0].delivery else f"module{suffix}")
        # Any other build runs where the user started us, since their flags may name files there.
        self.working_folder = folder if builds[0].delivery else None

    def arguments(self) -> list[str]:
        """Writes the compiler's input files, and returns its arguments."""
        first = self._named[0]
        # Unlike the flags that dump single executables, these leave the module's bytes as they would be.
        dumps = [] if first.is_only_run else [f"--dump-compilation-phases-to={self._folder}"]
        dumps.append("--mlir-print-assume-verified")  # each pass has had its result verified
        if not first.can_batch:
            dumps += ["--mlir-print-debuginfo", *WITHOUT_WEIGHTS]
        if first.times_dispatches:
            dumps.append(f"--iree-hal-dump-executable-benchmarks-to={self._folder}")
        if first.delivery:
            return [*dumps, *write_recipe(first, self._folder, link=True)]

        flags = [*_QUICK_FLAGS, *first.all_flags, *dump_flags(first, self._folder)]
        if entries := [entry for build in self._named for entry in build.rules]:
            flags.append(spec_option(spec_flag(flags), self._write(SPEC_FILE, spec_text(entries))))
        if first.rewrites:
            flags.append(f"{REWRITE_FLAG}={self._write(REWRITES_FILE, first.rewrites)}")
        if first.rounded_weights:
            flags += import_flags({ROUNDED_SCOPE: first.rounded_weights})
            if first.weights:
                flags.append(PACK_AT_LOAD_FLAG)  # as a large model's other weights are
        if first.stop_at:
            flags += [f"--compile-to={first.stop_at}", "--emit-mlir-bytecode"]
        source = self._abi.path if self._abi else first.source
        if self._abi:
            flags.append("--compile-from=abi")
        elif first.stop_at == "abi" and isinstance(source, Path):
            flags = [*input_type_flags(source), *flags]
        if isinstance(source, str):
            source = self._write("module.mlir", _joined([str(build.source) for build in self._named]))
            flags.insert(0, "--mlir-disable-threading")
        return [*dumps, *flags, str(source), "-o", str(self._module)]

    def _write(self, name: str, text: str) -> Path:
        write_whole(self._folder / name, text)
        return self._folder / name

    def _dump(self, phase: str) -> Path | None:
        return next(self._folder.glob(f"*.{phase}.mlir"), None)

    def outcomes(self, compile_s: float) -> dict[Build, Binary | Failure]:
        """What became of each build, once the compiler has succeeded. The binaries' files are still in the folder."""
        if not self._module.is_file():
            raise TilegaugeError("the compiler wrote no module; check the extra compiler flags")
        module_digest, lowered, dropped = content_digest(self._module), self._lowered(), self._dropped()
        kernels, counts = read_kernels(self._folder, lowered), self._dispatch_counts()
        compile_ns = compile_s * 1e9 + ((self._abi and self._abi.compile_ns) or 0)
        code = {named.function: _code_of(named.function, lowered) for named in self._named if named.can_batch}
        sizes = [1 + len(str(code.get(named.function))) for named in self._named]
        outcomes: dict[Build, Binary | Failure] = {}
        for build, named, size in zip(self.builds, self._named, sizes, strict=True):
            own = [entry for entry in named.rules if entry.step in dropped]
            # A kernel is nothing but its configuration. A model without one of its entries is still of use.
            if not build.delivery and any(build.can_batch or not entry.patterns for entry in own):
                outcomes[build] = _DROPPED
                continue
            binary = Binary(self._module, named.function, digest(module_digest, named.function), build.launches)
            binary = replace(
                binary,
                kernels=tuple(kernels),
                compile_s=compile_s,
                compile_ns=round(compile_ns * size / sum(sizes)),
                module_bytes=round(self._module.stat().st_size * size / sum(sizes)),
                dispatch_count=counts.get(named.function) if build.can_batch else sum(counts.values()),
            )
            if not build.can_batch:
                phases = {phase: path for phase in get_args(Phase) if (path := self._dump(phase))}
                sources = tuple(sorted(self._folder.glob("*_benchmark.mlir")))
                binary = replace(binary, phases=phases, dropped=dropped, benchmark_sources=sources)
            elif own_code := code[named.function]:
                called = tuple(kernel for kernel in kernels if kernel.name in {name for name, _ in own_code})
                binary = replace(binary, fingerprint=digest([text for _, text in own_code]), kernels=called)
            outcomes[build] = binary
        return outcomes

    def explained(self, failure: Failure, compiler: str, timeout_s: float) -> Failure:
        """Returns the failure of the batch's one build, with the dispatch at fault and its place in the source."""
        build, flow, sources = self.builds[0], self._dump("flow"), self._dump("executable-sources")
        failure = replace(failure, build=build, places=tuple(error_places(failure.log)))
        if not flow or failure.status != "compile_failed":
            return failure
        with suppress(UnreadableIr):  # the compiler may be of another release than the bindings
            module = parse_dump(flow)
            failure = located(failure, module)
            # The search costs up to another compile, which a tuner's candidate is not worth.
            if sources and not (failure.dispatch or build.rules or build.rewrites):
                dispatch = fails_alone(failure, parse_dump(sources), [compiler, *build.flags], self._folder, timeout_s)
                failure = located(failure, module, dispatch)
        return failure

    def _dispatch_counts(self) -> dict[str, int]:
        """Counts the dispatches in each function. The text is read, since it may be of any release of IREE."""
        path = self._dump("stream")
        text = path.read_text(errors="replace") if path else ""
        functions = re.findall(r"^  util\.func [^@\n]*@([^(\n]+)([^\n]*(?:\n(?:    |  \^)[^\n]*)*)", text, re.MULTILINE)
        return {name: body.count("stream.cmd.dispatch ") for name, body in functions}

    def _dropped(self) -> tuple[str, ...]:
        entries = [entry for build in self._named for entry in build.rules]
        configured = self._dump("executable-configurations")
        if not entries or not configured:
            return ()
        return dropped_entries(entries, read_dispatches(parse_dump(configured)).values())

    def _lowered(self) -> Op | None:
        """The module with its generated code, for the builds that need it and the compilers whose IR we can read."""
        first, path = self.builds[0], self._dump("executable-targets")
        if path and (first.can_batch or dump_flags(first, self._folder)):
            with suppress(UnreadableIr):
                return parse_dump(path)
        return None


def input_type_flags(source: Path) -> list[str]:
    """Left to detect portable StableHLO, IREE fails if it is to stop at an early phase."""
    with source.open("rb") as stream:
        is_portable = b"StableHLO_v" in stream.read(32)  # where bytecode names its producer
    return ["--iree-input-type=stablehlo"] if is_portable else []


def _joined(sources: Sequence[str]) -> str:
    """Returns one module, which has each shared executable once."""
    text, shared = "\n".join(sources), re.compile(rf"(?ms)^stream\.executable private @{SHARED_PREFIX}.*?^}}$")
    return "\n".join([shared.sub("", text), *dict.fromkeys(shared.findall(text))])


def _renamed(build: Build, name: str) -> Build:
    """The build with symbols and steps of its own, so that nothing in it meets another build's."""
    marker = f'{STEP_ATTRIBUTE} = "'
    source = str(build.source).replace(f"@{build.function}(", f"@{name}(").replace(marker, f"{marker}{name}_")
    source = source.replace(f"{build.function}_dispatch_", f"{name}_dispatch_")  # executables beside the function
    entries = tuple(replace(entry, step=f"{name}_{entry.step}") for entry in build.rules)
    return replace(build, source=source, rules=entries, function=name)


def _code_of(function: str, lowered: Op | None) -> list[tuple[str, object]]:
    """Returns the name of each dispatch that one function of a batch calls, with all that makes up its code."""
    if not lowered or function not in (functions := lowered.symbols("util.func")):
        return []
    executables, code = lowered.symbols("hal.executable"), list[tuple[str, object]]()
    for call in dispatch_calls(functions[function], functions):
        executable, name = call.entry_point
        code.append((name, (_workload(call), _nameless_text(executables[executable], name))))
    return code


def _workload(call: Op) -> list[float | None]:
    """The numbers from which a dispatch works out how many workgroups it has."""
    values = call.operands[: call.integers("operandSegmentSizes")[0]]
    return [value.producer.number("value") if value.producer else None for value in values]


def _nameless_text(executable: Op, entry_point: str) -> str:
    """The executable's code and workgroup counts, without the names that tell its build from others."""
    text = executable.text()
    for name in sorted((entry_point, executable.symbol), key=len, reverse=True):
        text = text.replace(name, "")
    return text
