"""The flags that mean the same on every verb, and the options that they become."""

from __future__ import annotations

from argparse import Namespace
from typing import TYPE_CHECKING

from tilegauge.cli.parser import Add

if TYPE_CHECKING:
    from tilegauge.api.options import BenchOptions, ToolchainOptions


def split_runtime_flags(argv: list[str]) -> tuple[list[str], list[str]]:
    """Splits a command line into our part, and all that follows --runtime-flags."""
    end = argv.index("--runtime-flags") if "--runtime-flags" in argv else len(argv)
    return argv[:end], argv[end + 1 :]


def add_cache_flag(add: Add) -> None:
    help = "for binaries and trials (default: $TILEGAUGE_CACHE_DIR, or the user's cache folder)"
    add("--cache-dir", metavar="DIR", help=help)


def add_toolchain_flags(add: Add) -> None:
    add("--iree-bin-dir", metavar="DIR", help="your own build of IREE, to compile and run with (default: installed)")
    add_cache_flag(add)


def add_format_flag(add: Add) -> None:
    add("--format", choices=("text", "json", "csv", "markdown"), default="text", help="of standard output")


def add_common_flags(add: Add, targets: str, peer: str, timeout: str) -> None:
    add("--target", metavar=targets, help="what to compile for")
    help = "such as znver4, sm_80, gfx942 or host (default: this machine's; IREE's for vulkan)"
    add("--arch", metavar="NAME", help=help)
    add("-j", "--threads", type=int, metavar="N", help="runtime threads (default: one for each core)")
    add("--peer", action="store_true", help=f"also time {peer}")
    add("--python", metavar="COMMAND", help="the interpreter that runs modules: Torq's, or 'ssh board python3'")
    add("--timeout", metavar="TIME", help=f"the limit for one compile or one call (default {timeout})")
    add_toolchain_flags(add)
    add_format_flag(add)


def toolchain_options(args: Namespace) -> ToolchainOptions:
    return {"timeout": args.timeout, "iree_bin_dir": args.iree_bin_dir, "cache_dir": args.cache_dir}


def common_options(args: Namespace) -> BenchOptions:
    return {
        "target": args.target,
        "arch": args.arch,
        "threads": args.threads,
        "peer": args.peer,
        "python": args.python,
        "compile_flags": args.compile_flags,
        **toolchain_options(args),
    }
