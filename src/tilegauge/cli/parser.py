"""A verb's parser: it suggests what was meant, and sets aside the flags that are for the compiler."""

import argparse
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NoReturn, TypeAlias

from tilegauge.core.errors import TilegaugeError, one_of, suggestion
from tilegauge.core.terminal import wrapped

Add: TypeAlias = Callable[..., None]  # adds a flag, and takes what argparse's `add_argument` takes

_COMPILER_FLAGS = ("--iree-", "--mlir-", "--torq-")
_TAKE_FLAGS = ("--flags-a", "--flags-b")  # their values look like flags, and argparse would take them for some
# Old spellings that scripts still have, and that IREE no longer takes.
_RENAMED = {
    "--iree-hal-cuda-llvm-target-arch": "--iree-cuda-target",
    "--iree-hip-target": "--iree-rocm-target",
    "--iree-flow-split-matmul-reduction": "--iree-dispatch-creation-split-matmul-reduction",
}


def _choice(choices: Collection[str], word: str) -> str:
    if word not in choices:
        raise argparse.ArgumentTypeError(f"it must be {one_of(word, choices)}")
    return word


class _Help(argparse.HelpFormatter):
    """Breaks no word, not even at a hyphen. A paragraph that has lines of its own keeps them."""

    def _split_lines(self, text: str, width: int) -> list[str]:
        return wrapped(text, width).split("\n")

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        return text if "\n" in text else wrapped(text, width, indent)


class _StoreOnce(argparse.Action):
    """A flag that takes one value may be repeated only with that value, since the other would be dropped."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        if flag and parser.given.setdefault(self.dest, values) != values:
            parser.error(f"{flag} is given twice, as {parser.given[self.dest]} and as {values}; it takes one value")
        setattr(namespace, self.dest, values)


class Parser(argparse.ArgumentParser):
    """The help starts with the flags that `common` lists. Arguments that `hidden` names are parsed, but not shown.

    A flag in `repeated`, which other verbs take once, gives a list.
    """

    def __init__(
        self,
        verb: str,
        operands: str,
        description: str,
        hidden: Collection[str] = (),
        common: Collection[str] = (),
        repeated: Collection[str] = (),
    ) -> None:
        usage = " ".join(filter(None, ["tilegauge", verb, operands, "[flags]"]))
        epilog = "Other --iree-, --mlir- and --torq- flags go to the compiler; write them as --flag=value."
        super().__init__(f"tilegauge {verb}", usage, description, epilog, formatter_class=_Help, allow_abbrev=False)
        self.flags, self._hidden, self._common = {"-h", "--help"}, hidden, common
        self._repeated = repeated
        self.given: dict[str, object] = {}  # the values of the flags so far
        self.register("action", None, _StoreOnce)
        self.add: Add = partial(self._add, self.add_argument)

    def group(self, title: str, description: str | None = None) -> Add:
        """Starts a section of the help, and returns the function that adds flags to it."""
        return partial(self._add, self.add_argument_group(title, description).add_argument)

    def _add(self, add_argument: Callable[..., argparse.Action], *names: str, **spec: Any) -> None:
        if set(names) & set(self._repeated):
            spec |= {"action": "append", "help": f"{spec['help']}; may be repeated"}
        if "choices" in spec:
            spec["type"] = partial(_choice, spec["choices"])
        action = (self.add_argument if set(names) & set(self._common) else add_argument)(*names, **spec)
        self.flags.update(action.option_strings)
        if action.dest in self._hidden:
            action.help = argparse.SUPPRESS

    def error(self, message: str) -> NoReturn:
        raise TilegaugeError(f"{message} (see `{self.prog} --help`)")

    def parse_own(self, argv: Sequence[str]) -> argparse.Namespace:
        """Parses a command line that may hold no flags for the compiler."""
        args, unknown = self.parse_known_intermixed_args(argv)
        if flags := [word.partition("=")[0] for word in unknown if word.startswith("-")]:
            self.error(f"unknown flag {flags[0]}{suggestion(flags[0], self.flags)}")
        if unknown:
            self.error(f"unexpected {unknown[0]}")
        return args

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        """Parses a command line, with the compiler's part as `compile_flags` and the runtime's as `runtime_flags`."""
        own, compile_flags, words = [], [], iter(argv)
        for word in words:
            if word == "--runtime-flags" and word in self.flags:
                break
            name, sign, value = word.partition("=")
            if name.startswith(_COMPILER_FLAGS) and name not in self.flags:
                compile_flags.append(_RENAMED.get(name, name) + sign + value)
            elif word in _TAKE_FLAGS and word in self.flags:
                own.append(f"{word}={next(words, '')}")
            else:
                own.append(word)
        args = self.parse_own(own)
        args.compile_flags, args.runtime_flags = compile_flags, [*getattr(args, "runtime_flags", ()), *words]
        return args
