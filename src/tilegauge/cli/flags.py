"""The flags that mean the same on every verb."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from tilegauge.core.errors import TilegaugeError, one_of, suggestion

_COMPILER_FLAGS = ("--iree-", "--mlir-", "--torq-")
# Old spellings that scripts still have, and that IREE no longer takes.
_RENAMED = {
    "--iree-hal-cuda-llvm-target-arch": "--iree-cuda-target",
    "--iree-hip-target": "--iree-rocm-target",
    "--iree-flow-split-matmul-reduction": "--iree-dispatch-creation-split-matmul-reduction",
}


class Parser(argparse.ArgumentParser):
    def __init__(self, verb: str, operands: str, description: str) -> None:
        super().__init__(
            prog=f"tilegauge {verb}",
            usage=" ".join(filter(None, ["tilegauge", verb, operands, "[flags]"])),
            description=description,
            epilog="Other --iree-, --mlir- and --torq- flags go to the compiler; write them as --flag=value.",
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        raise TilegaugeError(f"{message} (see `{self.prog} --help`)")

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices is not None and value not in action.choices:
            raise argparse.ArgumentError(action, f"it must be {one_of(value, list(action.choices))}")

    def parse_own(self, argv: Sequence[str]) -> argparse.Namespace:
        args, unknown = self.parse_known_intermixed_args(argv)
        if flag := next((word.partition("=")[0] for word in unknown if word.startswith("-")), None):
            self.error(f"unknown flag {flag}{suggestion(flag, self._option_string_actions)}")
        if unknown:
            self.error(f"unexpected {unknown[0]}")
        return args

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        """What is meant for the compiler comes back as `compile_flags`."""
        own = self._option_string_actions
        compile_flags = [
            word for word in argv if word.startswith(_COMPILER_FLAGS) and word.partition("=")[0] not in own
        ]
        args = self.parse_own([word for word in argv if word not in compile_flags])
        split = (flag.partition("=") for flag in compile_flags)
        args.compile_flags = [_RENAMED.get(name, name) + sign + value for name, sign, value in split]
        return args


def split_runtime_flags(argv: list[str]) -> tuple[list[str], list[str]]:
    """Ours, and all that follows --runtime-flags."""
    end = argv.index("--runtime-flags") if "--runtime-flags" in argv else len(argv)
    return argv[:end], argv[end + 1 :]


def add_function_flags(group: Any) -> None:
    add = group.add_argument
    add("--function", metavar="NAME", help="the function to call (default: main, or the only one)")
    add(
        "--input",
        dest="inputs",
        action="append",
        metavar="VALUE",
        help="@x.npy, 2x4xf32=1 or 4xbf16=@x.bin, for each argument (default: made up)",
    )
    add(
        "--expected-output",
        "--expected_output",
        dest="expected_outputs",
        action="append",
        metavar="VALUE",
        help="likewise, for each result",
    )
    add("--rtol", type=float, metavar="X", help="relative tolerance (default: follows from the types)")
    add("--atol", type=float, metavar="X", help="absolute tolerance")


def add_toolchain_flags(group: Any) -> None:
    add = group.add_argument
    add("--iree-bin-dir", metavar="DIR", help="your own build of IREE, to compile and run with (default: installed)")
    add_cache_flag(group)


def add_cache_flag(group: Any) -> None:
    group.add_argument(
        "--cache-dir",
        metavar="DIR",
        help="for binaries and trials (default: $TILEGAUGE_CACHE_DIR, or the user's cache folder)",
    )


def add_common_flags(group: Any, targets: str, peer: str, timeout: str) -> None:
    add = group.add_argument
    add("--target", metavar=targets, help="what to compile for")
    add(
        "--arch",
        metavar="NAME",
        help="such as znver4, sm_80, gfx942 or host (default: this machine's; IREE's for vulkan)",
    )
    add("-j", "--threads", type=int, metavar="N", help="runtime threads (default: one for each core)")
    add("--peer", action="store_true", help=f"also time {peer}")
    add("--timeout", metavar="TIME", help=f"the limit for one compile or one call (default {timeout})")
    add_toolchain_flags(group)
    add("--format", choices=("text", "json", "csv", "markdown"), default="text", help="of standard output")
