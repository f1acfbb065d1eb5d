"""Several builds as one module. Half of a small compile is start-up, and a batch pays for that once."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tilegauge.compiler.build import Binary, Build, Failure
from tilegauge.compiler.gpu_code import dump_flags, read_kernels
from tilegauge.compiler.repeats import launch_flags
from tilegauge.compiler.spec import dropped_rules, spec_flag, spec_option, spec_text
from tilegauge.core.digest import digest
from tilegauge.core.files import write_whole
from tilegauge.ir.marks import STEP_ATTRIBUTE

# None of these changes a kernel's code. They save time, and keep scratch paths out of the module.
# `--verify=false` would save more, but it turns some of IREE's compile errors into wrong kernels.
_QUICK_FLAGS = ("--iree-llvmcpu-debug-symbols=false", "--iree-vm-bytecode-module-strip-source-map")


def _renamed(build: Build, name: str) -> Build:
    """The build with a function and steps of its own, so that no rule meets another build's ops."""
    assert isinstance(build.source, str)
    marker = f'{STEP_ATTRIBUTE} = "'
    source = build.source.replace(f"@{build.function}(", f"@{name}(").replace(marker, f"{marker}{name}_")
    source = source.replace(f"@{build.function}_dispatch_", f"@{name}_dispatch_")  # of a lifted kernel
    rules = tuple(replace(rule, step=f"{name}_{rule.step}") for rule in build.rules)
    return replace(build, source=source, rules=rules, function=name)


def _code_fingerprint(lowered: str, function: str) -> str | None:
    """A hash of the LLVM code and workgroup counts of the kernels that `function` dispatches, without their names."""

    def definition(kind: str, name: str) -> str:
        start = re.search(rf"^  {kind} \w+ @{re.escape(name)}\b", lowered, re.MULTILINE)
        return lowered[start.start() : lowered.find("\n  }", start.start())] if start else ""

    names = re.findall(r"stream\.cmd\.dispatch @(\w+)::", definition(r"util\.func", function))
    labels = rf'@\w+_dispatch_\w+|#\w+\b(?!\.)|{STEP_ATTRIBUTE} = "\w+"'
    kernels = [re.sub(labels, "", definition(r"hal\.executable", name)) for name in names]
    return digest(kernels) if kernels and all(kernels) else None


class Batch:
    """Generated builds with equal flags, or one build of a user's file."""

    def __init__(self, builds: Sequence[Build], folder: Path) -> None:
        self._folder = folder
        self._builds = [_renamed(build, f"build{i}") for i, build in enumerate(builds)] if builds[1:] else builds
        self.module = folder / "module.vmfb"

    def arguments(self) -> list[str]:
        """Writes the compiler's input files, and returns its arguments."""
        source, flags = self._builds[0].source, [*_QUICK_FLAGS, *self._builds[0].flags]
        flags += [*launch_flags(self._builds[0]), *dump_flags(self._builds[0], self._folder)]
        if isinstance(source, str):
            source = self._folder / "module.mlir"
            write_whole(source, "\n".join(str(build.source) for build in self._builds))
            flags = ["--mlir-disable-threading", *flags, f"--dump-compilation-phases-to={self._folder}"]
        if rules := [rule for build in self._builds for rule in build.rules]:
            write_whole(self._folder / "spec.mlir", spec_text(rules))
            flags.append(spec_option(spec_flag(flags), self._folder / "spec.mlir"))
            flags.append(f"--iree-hal-dump-executable-configurations-to={self._folder}")
        return [*flags, str(source), "-o", str(self.module)]

    def outcomes(self, module: Path) -> list[Binary | Failure]:
        """What became of each build, once the compiler has succeeded and the module has moved to `module`."""
        configured = [path.read_text(errors="replace") for path in self._folder.glob("configured_*.mlir")]
        lowered = "".join(path.read_text() for path in self._folder.glob("*.executable-targets.mlir"))
        outcomes: list[Binary | Failure] = []
        for build in self._builds:
            if dropped_rules(build.rules, configured):
                outcomes.append(Failure("compile_failed", "IREE dropped the configuration, and used its own"))
            else:
                fingerprint = _code_fingerprint(lowered, build.function) or digest(module.stem, build.function)
                kernels = read_kernels(self._folder, lowered, build)
                outcomes.append(Binary(module, build.function, fingerprint, build.launches, kernels))
        return outcomes
