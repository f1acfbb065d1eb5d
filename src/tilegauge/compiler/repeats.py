"""IREE's flag that has each kernel launched many times in one call."""

from collections.abc import Sequence

from tilegauge.compiler.build import Build

REPEAT_FLAG = "--iree-hal-benchmark-dispatch-repeat-count"


def launch_flags(build: Build) -> list[str]:
    return [f"{REPEAT_FLAG}={build.launches}"] if build.launches > 1 else []


def repeats_dispatches(flags: Sequence[str]) -> bool:
    """A kernel that adds to its output gives another answer when it is run twice, however right it is."""
    return any(flag.startswith(REPEAT_FLAG) and not flag.endswith("=1") for flag in flags)
