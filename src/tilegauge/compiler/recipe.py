"""A build as a folder, from which stock iree-compile makes the module without tilegauge."""

from __future__ import annotations

from pathlib import Path

from tilegauge.compiler.build import Build
from tilegauge.compiler.repeats import launch_flags
from tilegauge.compiler.rewrites import REWRITE_FLAG
from tilegauge.compiler.spec import spec_flag, spec_text
from tilegauge.core.files import make_folder, read_whole, write_whole
from tilegauge.ir.marks import REWRITES_FILE

MODULE = "tuned.vmfb"
SOURCES = ("source.mlir", "source.mlirbc")


def write_recipe(build: Build, folder: Path, link: bool = False) -> list[str]:
    """Returns the arguments that compile it, when run in the folder. With `link`, the user's file is not copied."""
    source = SOURCES[isinstance(build.source, Path) and build.source.suffix == ".mlirbc"]
    flags = [*build.flags, *launch_flags(build)]
    if not any(flag.startswith(spec_flag(flags)) for flag in flags):
        flags.append(f"{spec_flag(flags)}=spec.mlir")
    make_folder(folder)
    if build.rewrites:
        flags.append(f"{REWRITE_FLAG}={REWRITES_FILE}")
        write_whole(folder / REWRITES_FILE, build.rewrites)
    if link:
        (folder / source).symlink_to(build.source)
    else:
        write_whole(folder / source, build.source if isinstance(build.source, str) else read_whole(build.source))
    write_whole(folder / "spec.mlir", spec_text(build.rules))
    write_whole(folder / "flags.txt", "".join(f"{_quoted(flag)}\n" for flag in flags))
    return ["@flags.txt", source, "-o", MODULE]


def _quoted(flag: str) -> str:
    # LLVM splits a flag file at spaces as well as at line ends, and takes a backslash to escape anything.
    return "".join(f"\\{char}" if char in " \t\"'\\" else char for char in flag)
