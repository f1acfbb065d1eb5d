"""Writes sequences in MLIR's transform dialect. One that meets something unexpected stops, and changes nothing."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

OP = "!transform.any_op"
VALUE = "!transform.any_value"
PARAM = "!transform.any_param"
_COUNT = "!transform.param<i64>"


class Script:
    """The body of one named sequence."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth = 2

    def write(self, line: str) -> None:
        self._lines.append("  " * self._depth + line)

    def let(self, op: str, name: str = "") -> str:
        name = name or f"%{len(self._lines)}"
        self.write(f"{name} = transform.{op}")
        return name

    def find(self, clause: str, within: str) -> str:
        """Returns the ops that the clause matches. `within` itself is among those that are looked at."""
        return self.let(f"structured.match {clause} in {within} : ({OP}) -> {OP}")

    def require(self, ops: str, count: int) -> None:
        found = self.let(f"num_associations {ops} : ({OP}) -> {_COUNT}")
        wanted = self.let(f"param.constant {count} : i64 -> {_COUNT}")
        self.write(f"transform.match.param.cmpi eq {found}, {wanted} : {_COUNT}")

    def require_same(self, op: str, other: str) -> None:
        self.require(self.let(f"merge_handles deduplicate {op}, {other} : {OP}"), 1)

    def one(self, clause: str, within: str) -> str:
        self.require(found := self.find(clause, within), 1)
        return found

    def producer(self, op: str, operand: int) -> str:
        return self.let(f"get_producer_of_operand {op}[{operand}] : ({OP}) -> {OP}")

    def operand(self, op: str, operand: int) -> str:
        return self.let(f"get_operand {op}[{operand}] : ({OP}) -> {VALUE}")

    def split(self, ops: str, count: int) -> list[str]:
        names = [f"%op{len(self._lines)}_{number}" for number in range(count)]
        self.let(f"split_handle {ops} : ({OP}) -> ({', '.join([OP] * count)})", ", ".join(names))
        return names

    def annotate(self, op: str, name: str, value: str) -> None:
        param = self.let(f"param.constant {value} -> {PARAM}")
        self.write(f'transform.annotate {op} "{name}" = {param} : {OP}, {PARAM}')

    def add_globals(self, definitions: Iterable[str], module: str) -> None:
        """A global cannot be imported as a function is, so it goes in as text."""
        text = self.let(f"param.constant {json.dumps(' '.join(definitions))} -> {PARAM}")
        self.write(f"transform.util.deserialize_module {text} into {module} : {PARAM}, {OP}")

    def run_pass(self, name: str, target: str, options: str = "") -> str:
        given = f" with options = {{{options}}}" if options else ""
        return self.let(f'apply_registered_pass "{name}"{given} to {target} : ({OP}) -> {OP}')

    @contextmanager
    def _block(self, head: str) -> Iterator[str]:
        argument = f"%op{len(self._lines)}"
        self.write(f"transform.{head} {{")
        self.write(f"^bb0({argument}: {OP}):")
        self._depth += 1
        yield argument
        self._depth -= 1
        self.write("}")

    @contextmanager
    def attempt(self, ops: str, comment: str) -> Iterator[str]:
        """What is written within runs on each op, which it gives. Where it stops early, the next op is tried."""
        self.write(f"// {comment}")
        with (
            self._block(f"foreach {ops} : {OP}") as each,
            self._block(f"sequence {each} : {OP} failures(suppress)") as tried,
            self._block(f"sequence {tried} : {OP} failures(propagate)") as op,
        ):
            yield op

    def text(self, name: str, argument: str, result: str = "", attributes: str = "") -> str:
        """Returns the named sequence. It uses up its argument, unless that is also its result."""
        use = "readonly" if result == argument else "consumed"
        head, end = f"  transform.named_sequence @{name}({argument}: {OP} {{transform.{use}}})", "    transform.yield"
        if result:
            head, end = f"{head} -> {OP}", f"{end} {result} : {OP}"
        if attributes:
            head += f" attributes {{{attributes}}}"
        return "\n".join([f"{head} {{", *self._lines, end, "  }\n"])


def clause(name: str, attributes: Sequence[tuple[str, str]] = (), operand_types: Sequence[object] = ()) -> str:
    """Returns the part of a `transform.structured.match` that says which ops it finds."""
    text = f'ops{{["{name}"]}}'
    if attributes:
        text += f" attributes {{{', '.join(f'{key} = {value}' for key, value in attributes)}}}"
    return text + (f" filter_operand_types = [{', '.join(map(str, operand_types))}]" if operand_types else "")


def module_text(symbols: Sequence[str]) -> str:
    return "module attributes {transform.with_named_sequence} {\n" + "\n".join(symbols) + "}\n"
