"""The two sides of an alternation: how each is compiled, and what runs it."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tilegauge.compiler.build import Binary, Build, Failure
from tilegauge.compiler.compiler import Compiler
from tilegauge.compiler.install import Toolchain, compile_failure, compiler_of, interpreter_of, try_flags
from tilegauge.compiler.repeats import REPEAT_FLAG, repeats_dispatches
from tilegauge.core.digest import digest
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.settings import split_words
from tilegauge.runtime import hostlock
from tilegauge.tuning.session import Session


@dataclass
class Side:
    letter: str
    flags: list[str]
    iree: Path | None
    python: list[str]
    facts: dict[str, Any]  # its toolchain, as that becomes known

    @classmethod
    def of(cls, letter: str, options: Mapping[str, Any]) -> Side:
        flags, iree, python = (options.get(f"{name}_{letter}") for name in ("flags", "iree", "python"))
        flags, iree = split_words(flags, f"--flags-{letter}"), Path(iree) if iree else None
        if iree and not iree.exists():
            raise TilegaugeError(f"--iree-{letter}: there is no {iree}")
        if repeats_dispatches([*flags, *(options.get("compile_flags") or ())]):
            raise TilegaugeError(f"compare checks every answer, so takes no {REPEAT_FLAG}")
        own = iree and interpreter_of(iree)
        command = split_words(python, f"--python-{letter}") or (
            [own] if own else split_words(options.get("python"), "--python")
        )
        return cls(letter, flags, iree, command, {})

    def label(self, model: str | None, other: Side) -> str:
        python = shlex.join(self.python) if self.python != other.python else ""
        own = " ".join(filter(None, [os.fspath(self.iree) if self.iree else python, *self.flags]))
        return " with ".join(filter(None, [model, own])) or "IREE's defaults"

    @cached_property
    def _toolchain(self) -> Toolchain | None:
        return compiler_of(self.iree) if self.iree else None

    def compile(self, session: Session, builds: Sequence[Build], on_poll: Callable[[], None]) -> list[Binary | Failure]:
        compiler, settings = session.compiler, session.settings
        if self._toolchain:
            compiler = Compiler(self._toolchain, session.cache, digest(session.machine), settings.compile_jobs)
        own = [replace(build, flags=(*build.flags, *self.flags)) for build in builds]
        with hostlock.busy():
            if own and self.flags and "iree_compiler" not in self.facts:
                # A misspelt flag is bad usage, and must not pass for a regression in every row.
                child = try_flags(compiler.toolchain, own[0].flags)
                if failure := compile_failure(child):
                    raise TilegaugeError(f"IREE does not take --flags-{self.letter}: {failure.reason}")
            self.facts["iree_compiler"] = compiler.toolchain.version
            compiled = compiler.compile(own, settings.timeout_s, on_poll=on_poll)
        return [compiled[build] for build in own]
