"""How one side of a comparison is compiled, and what runs it."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from tilegauge.compiler.build import REPEAT_FLAG, Binary, Build, Failure, Poll, repeats_dispatches
from tilegauge.compiler.install import Toolchain, UnsupportedRelease, compile_failure, find_toolchain, try_flags
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.flags import expanded
from tilegauge.core.releases import Iree, find_iree
from tilegauge.core.settings import Settings, split_words
from tilegauge.frontends.guarded import lowering_flags
from tilegauge.measure.verifier import plain_build
from tilegauge.records.schema import MachineRecord
from tilegauge.runtime import hostlock
from tilegauge.runtime.worker.runtime import bindings
from tilegauge.tuning.session import Session


@dataclass
class Side:
    letter: str
    flags: list[str]  # its own, after those that both sides get
    iree: Iree | None
    python: list[str]
    tools: Path | None = None  # a folder of IREE's programs, which then run its modules
    facts: MachineRecord = field(default_factory=MachineRecord)  # its compiler and runtime, as they become known

    @classmethod
    def of(cls, letter: str, options: Mapping[str, Any]) -> Self:
        """Reads the options that end in `_a`, or in `_b`, and else those for both sides."""
        flags = expanded(split_words(options.get(f"flags_{letter}"), f"--flags-{letter}"))
        if repeats_dispatches([*flags, *(options.get("compile_flags") or ())]):
            raise TilegaugeError(f"compare checks every answer, so takes no {REPEAT_FLAG}")
        settings, name = Settings.of(options), options.get(f"iree_{letter}")
        own_python = split_words(options.get(f"python_{letter}"), f"--python-{letter}")
        shared_python = split_words(settings.python, "--python")
        if name is None:
            iree = None if settings.iree is None else settings.named_iree
            return cls(letter, flags, iree, own_python or settings.interpreter or [])
        iree = find_iree(name, settings.cache, f"--iree-{letter}")
        return cls(letter, flags, iree, own_python or list(iree.python) or shared_python)

    @classmethod
    def pair(cls, options: Mapping[str, Any]) -> tuple[Self, Self]:
        """Returns A and B. A build without bindings runs on its own programs, and so then does the other side."""
        sides = cls.of("a", options), cls.of("b", options)
        if any(side.iree and side.iree.has_runners and not side.python for side in sides):
            for side in sides:
                if side.iree and side.iree.has_runners and side.python == list(side.iree.python):
                    side.tools = side.iree.bin_dir
                elif not side.python:
                    side.tools = Path(bindings().__file__).parent
        return sides

    def label(self, model: str, other: Self) -> str:
        python = shlex.join(self.python) if self.python != other.python else ""
        own = " ".join(filter(None, [self.iree.label if self.iree else python, *self.flags]))
        return " with ".join(filter(None, [model, own])) or "IREE's defaults"

    @cached_property
    def toolchain(self) -> Toolchain | None:
        """None stands for the compiler of the session."""
        return find_toolchain(self.iree.bin_dir) if self.iree else None

    def own_settings(self, settings: Settings) -> Settings:
        return replace(settings, iree=self.iree.name, iree_bin_dir=None) if self.iree else settings

    def for_import(self, settings: Settings) -> Settings:
        """Returns the settings with which this side's own compiler and flags lower an import."""
        flags = (*settings.compile_flags, *lowering_flags(self.flags))
        return replace(self.own_settings(settings), compile_flags=flags)

    def require_flags(self, toolchain: Toolchain, flags: Sequence[str]) -> None:
        """A flag that is misspelt, or that a release lacks, must not pass for a regression in every row.

        `flags` are those for both sides.
        """
        with hostlock.busy():
            if self.iree and (failure := compile_failure(try_flags(toolchain, flags))):
                raise UnsupportedRelease(f"{self.iree.label} does not take the flags of this build: {failure.reason}")
            if self.flags and (failure := compile_failure(try_flags(toolchain, [*flags, *self.flags]))):
                raise TilegaugeError(f"IREE does not take --flags-{self.letter}: {failure.reason}")

    def own_session(self, session: Session) -> Session:
        return session.with_toolchain(self.toolchain) if self.toolchain else session

    def own_build(self, build: Build) -> Build:
        return replace(build, flags=(*build.flags, *self.flags))

    def compile(self, session: Session, builds: Sequence[Build], on_poll: Poll) -> list[Binary | Failure]:
        """Compiles each build with this side's compiler and flags."""
        session, own = self.own_session(session), list(map(self.own_build, builds))
        toolchain = session.compiler.toolchain
        if builds and "iree_compiler" not in self.facts:
            self.require_flags(toolchain, builds[0].flags)
        self.facts["iree_compiler"] = toolchain.version
        compiled = session.compile_all(own, on_poll)
        return [compiled[build] for build in own]

    def plain_binary(self, session: Session, build: Build) -> Binary | None:
        """Compiles the build without any flag under test, if this side has such flags and it compiles without."""
        settings = replace(session.settings, compile_flags=(*session.settings.compile_flags, *self.flags))
        plain = plain_build(self.own_build(build), settings)
        binary = self.own_session(session).compile(plain) if plain else None
        return binary if isinstance(binary, Binary) else None
