"""How one side of a comparison is compiled, and what runs it."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from tilegauge.compiler.build import REPEAT_FLAG, Binary, Build, Failure, Poll, repeats_dispatches
from tilegauge.compiler.install import Toolchain, compile_failure, compiler_of, interpreter_of, try_flags
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.flags import expanded
from tilegauge.core.settings import Settings, split_words
from tilegauge.frontends.guarded import lowering_flags
from tilegauge.measure.verifier import plain_build
from tilegauge.records.schema import MachineRecord
from tilegauge.runtime import hostlock
from tilegauge.tuning.session import Session


@dataclass
class Side:
    letter: str
    flags: list[str]  # its own, after those that both sides get
    iree: Path | None
    python: list[str]
    facts: MachineRecord = field(default_factory=MachineRecord)  # its compiler and runtime, as they become known

    @classmethod
    def of(cls, letter: str, options: Mapping[str, Any]) -> Self:
        """Reads the options that end in `_a`, or in `_b`."""
        flags, iree, python = (options.get(f"{name}_{letter}") for name in ("flags", "iree", "python"))
        flags, iree = expanded(split_words(flags, f"--flags-{letter}")), Path(iree) if iree else None
        if iree and not iree.exists():
            raise TilegaugeError(f"--iree-{letter}: there is no {iree}")
        if repeats_dispatches([*flags, *(options.get("compile_flags") or ())]):
            raise TilegaugeError(f"compare checks every answer, so takes no {REPEAT_FLAG}")
        own = iree and interpreter_of(iree)
        command = split_words(python, f"--python-{letter}")
        if not command:
            command = [own] if own else split_words(options.get("python"), "--python")
        return cls(letter, flags, iree, command)

    def label(self, model: str, other: Self) -> str:
        python = shlex.join(self.python) if self.python != other.python else ""
        own = " ".join(filter(None, [os.fspath(self.iree) if self.iree else python, *self.flags]))
        return " with ".join(filter(None, [model, own])) or "IREE's defaults"

    @cached_property
    def toolchain(self) -> Toolchain | None:
        """None stands for the compiler that is installed with us."""
        return compiler_of(self.iree) if self.iree else None

    def for_import(self, settings: Settings) -> Settings:
        """Returns the settings with which this side's own compiler and flags lower an import."""
        bin_dir = Path(self.toolchain.compiler).parent if self.toolchain else settings.bin_dir
        flags = (*settings.compile_flags, *lowering_flags(self.flags))
        return replace(settings, iree_bin_dir=bin_dir, compile_flags=flags)

    def own_session(self, session: Session) -> Session:
        return session.with_toolchain(self.toolchain) if self.toolchain else session

    def own_build(self, build: Build) -> Build:
        return replace(build, flags=(*build.flags, *self.flags))

    def compile(self, session: Session, builds: Sequence[Build], on_poll: Poll) -> list[Binary | Failure]:
        """Compiles each build with this side's compiler and flags."""
        session, own = self.own_session(session), list(map(self.own_build, builds))
        toolchain = session.compiler.toolchain
        if own and self.flags and "iree_compiler" not in self.facts:
            # A misspelt flag is bad usage, and must not pass for a regression in every row.
            with hostlock.busy():
                if failure := compile_failure(try_flags(toolchain, own[0].flags)):
                    raise TilegaugeError(f"IREE does not take --flags-{self.letter}: {failure.reason}")
        self.facts["iree_compiler"] = toolchain.version
        compiled = session.compile_all(own, on_poll)
        return [compiled[build] for build in own]

    def plain_binary(self, session: Session, build: Build) -> Binary | None:
        """Compiles the build without any flag under test, if this side has such flags and it compiles without."""
        settings = replace(session.settings, compile_flags=(*session.settings.compile_flags, *self.flags))
        plain = plain_build(self.own_build(build), settings)
        binary = self.own_session(session).compile(plain) if plain else None
        return binary if isinstance(binary, Binary) else None
