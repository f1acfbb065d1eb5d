"""A few connected ops of a module, described so exactly that a transform script finds them again, and nothing else."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

from tilegauge.ir.ops import Op, Value
from tilegauge.ir.sizes import Size, is_open
from tilegauge.ir.types import TensorType
from tilegauge.ir.writing import emit
from tilegauge.ir.writing.emit import Function
from tilegauge.ir.writing.transform import OP, VALUE, Script, clause


@dataclass(frozen=True)
class Node:
    """One op. MLIR's own matcher compares it whole, but cannot follow a body that uses a constant from outside.

    Such an op has a `header` for all but its body, and its `pattern` is that of the value that the body yields.
    """

    name: str
    pattern: str
    header: str | None
    producers: tuple[tuple[int, int], ...]  # an operand's position, and the node that gives it
    users: int | None  # how many it must have; None if others may share it
    # A pattern cannot hold `linalg.index`. For a body with that: the way from its yield to each op, and its clause.
    steps: tuple[tuple[tuple[int, ...], str], ...] = ()


@dataclass(frozen=True)
class Subgraph:
    """The first node gives the result, and each of the others comes after one of its users."""

    nodes: tuple[Node, ...]
    inputs: tuple[tuple[int, int], ...]  # for each, a node and the position of its operand
    result_type: str
    # For constant weights, the way from their user to a constant: each step's operand, and its producer's name.
    weights: tuple[tuple[int, str], ...] = ()

    @classmethod
    def of(cls, chain: Sequence[Op], shared: Collection[Op], inputs: Sequence[tuple[Op, int]]) -> Subgraph:
        """`chain` has the ops that only the subgraph uses, in order. `shared` has those that feed them."""
        ops, nodes = in_node_order(chain, shared), []
        for op in ops:
            edges = [(at, value.producer) for at, value in enumerate(op.operands)]
            numbered = tuple((at, ops.index(producer)) for at, producer in edges if producer and producer in ops)
            users = len(op.results[0].users) if op in chain[:-1] else None
            nodes.append(Node(op.name, *_description(op), numbered, users, _steps(op)))
        return cls(tuple(nodes), tuple((ops.index(op), at) for op, at in inputs), str(chain[-1].results[0].type))

    @property
    def roots(self) -> str:
        """The clause that finds the ops at which the subgraph may end."""
        return f"{clause(self.nodes[0].name)} filter_result_type = {self.result_type}"

    def found_at(self, root: Op, own: Sequence[Op]) -> list[Op] | None:
        """Returns the op for each node, if a script may find the subgraph at `root`. It was made of the ops `own`."""
        found = {0: root}
        for number, node in enumerate(self.nodes):
            op = found[number]
            if op.name != node.name or len(op.operands) != len(own[number].operands):
                return None
            if node.users not in (None, len(op.results[0].users)):
                return None
            for operand, producer in node.producers:
                source = op.operands[operand].producer
                if not source or found.setdefault(producer, source) != source:
                    return None
        user = found[self.inputs[1][0]] if self.weights else root
        for operand, name in self.weights:
            if not (source := user.operands[operand].producer if user.operands else None) or source.name != name:
                return None
            user = source
        ops = [found[number] for number in range(len(self.nodes))]
        return ops if all(map(_may_pass_for, ops, own)) else None

    def require(self, script: Script, root: str) -> dict[int, str]:
        """Writes checks that stop the script unless the subgraph ends at `root`. Returns its nodes' handles."""
        handles = {0: root}
        for number, node in enumerate(self.nodes):
            op = compared = handles[number]
            if node.header:
                script.one(node.header, op)
                terminator = script.one(clause(f"{node.name.partition('.')[0]}.yield"), op)
                compared = script.producer(terminator, 0)
            for way, wanted in node.steps:
                script.one(wanted, reduce(script.producer, way, compared))
            if not node.steps:
                dag = f"iree.match.cast_compatible_dag_from_root {compared} {{ {node.pattern} }}"
                script.let(f"{dag} : ({OP}) -> ({VALUE}, {VALUE})", f"%ins{number}, %outs{number}")
            if node.users is not None:
                script.require(script.let(f"get_consumers_of_result {op}[0] : ({OP}) -> {OP}"), node.users)
            for operand, producer in node.producers:
                found = script.producer(op, operand)
                if producer in handles:
                    script.require_same(found, handles[producer])
                handles.setdefault(producer, found)
        source = handles[self.inputs[1][0]] if self.weights else ""
        for operand, name in self.weights:
            source = script.producer(source, operand)
            script.write(f'transform.match.operation_name {source} ["{name}"] : {OP}')
        return handles


def in_node_order(chain: Sequence[Op], shared: Collection[Op]) -> list[Op]:
    ops = [chain[-1]]
    for op in ops:
        producers = dict.fromkeys(value.producer for value in op.operands)
        ops += [found for found in producers if found and found not in ops and (found in chain or found in shared)]
    return ops


def _may_pass_for(op: Op, wanted: Op) -> bool:
    """MLIR's matcher takes any size where its pattern has an open one. Of a body, only the ops' names are compared."""
    for value, own in zip((*op.operands, *op.results), (*wanted.operands, *wanted.results), strict=False):
        shape, pattern = value.type.shape, own.type.shape
        if value.type.dtype != own.type.dtype or len(shape) != len(pattern):
            return False
        if any(size not in (None, other) for size, other in zip(pattern, shape, strict=True)):
            return False
    return [one.name for one in op.body] == [one.name for one in wanted.body] and op.attributes == wanted.attributes


def way_to_constant(user: Op, operand: int) -> tuple[tuple[int, str], ...]:
    """Follows a constant operand back through the first operands of the ops that work it out."""
    producer = user.operands[operand].producer
    assert producer
    return ((operand, producer.name), *(way_to_constant(producer, 0) if producer.operands else ()))


def function_text(ops: Sequence[Op], inputs: Sequence[tuple[Op, int]], type_of: Callable[[Value], TensorType]) -> str:
    """Writes the ops as a program of their own, which takes `inputs` and returns the last op's result."""
    fn = Function([type_of(op.operands[at]) for op, at in inputs])
    arguments = {use: argument.name for use, argument in zip(inputs, fn.arguments, strict=True)}
    known: dict[Value, str] = {}
    for number, op in enumerate(ops):
        constants = [value.producer for value in captured(op) if value.producer and value not in known]
        fn.write(_lines(constants, known))
        operands = []
        for at, value in enumerate(op.operands):
            if (op, at) in arguments or value in known:
                operands.append(arguments.get((op, at)) or known[value])
            elif value.type.tensor:  # only its shape counts
                operands.append(fn.empty(type_of(value)).name)
            elif op.name == "tensor.expand_shape" and is_padded(op.results[0]):  # no argument has its sizes
                axes = [axis for axis, size in enumerate(op.operands[0].type.shape) if size is None]
                dim = f"tensor.dim {operands[0]}, {fn.size(axes[at - 1])} : {op.operands[0].type}"
                operands.append(fn.scalar("size", dim))
            else:  # the open sizes of the result come last
                operands.append(fn.size(_open_sizes(op, type_of)[at - len(op.operands)]))
        fn.write(f"%r{number}:{len(op.results)} = {_generic_form(op, operands, known)}")
        known[op.results[0]] = f"%r{number}#0"
    return fn.text(emit.Value(known[ops[-1].results[0]], type_of(ops[-1].results[0])))


def is_padded(value: Value) -> bool:
    """Says whether the tensor is a padded image, perhaps with its channels split into groups."""
    op = value.producer
    if op and op.name == "tensor.expand_shape":
        before, after = op.operands[0].type.open_shape or (), value.type.open_shape or ()
        return list(filter(is_open, before)) == list(filter(is_open, after)) and is_padded(op.operands[0])
    return bool(op and op.name == "tensor.pad")


def _open_sizes(op: Op, type_of: Callable[[Value], TensorType]) -> list[Size]:
    sized = op.operands[0] if op.name == "tensor.insert_slice" else op.results[0]
    return [size for size, own in zip(type_of(sized).shape, sized.type.shape, strict=True) if own is None]


def captured(op: Op) -> list[Value]:
    """Returns the values from outside that the op's body uses."""
    own = {*op.arguments, *(result for inner in op.body for result in inner.results)}
    return list(dict.fromkeys(value for inner in op.body for value in inner.operands if value not in own))


def _steps(op: Op) -> tuple[tuple[tuple[int, ...], str], ...]:
    def walk(value: Value, way: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], str]]:
        if step := value.producer:
            yield way, clause(step.name, list(step.attributes.items()))
            for at, operand in enumerate(step.operands):
                yield from walk(operand, (*way, at))

    return tuple(walk(op.body[-1].operands[0], ())) if captured(op) and any(op.walk("linalg.index")) else ()


def _description(op: Op) -> tuple[str, str | None]:
    """Returns a node's pattern and header."""
    if not (constants := captured(op)):
        names = [f"%x{at}" for at in range(len(op.operands))]
        return f"{_block(op.operands, names)} %y:{len(op.results)} = {_generic_form(op, names, {})}", None
    used = [argument for argument in op.arguments if argument.users]
    known = {argument: f"%x{at}" for at, argument in enumerate(used)}
    body = [*(value.producer for value in constants if value.producer), *op.body[:-1]]
    header = clause(op.name, list(op.attributes.items()), [value.type for value in op.operands])
    return f"{_block(used, list(known.values()))} {_lines(body, known)}", header


def _block(arguments: Sequence[Value], names: Sequence[str]) -> str:
    return f"^bb0({', '.join(f'{name}: {value.type}' for name, value in zip(names, arguments, strict=True))}):"


def _lines(ops: Sequence[Op], known: dict[Value, str]) -> str:
    lines = []
    for op in ops:
        text = _generic_form(op, [known[value] for value in op.operands], known)
        for result in op.results:
            known[result] = f"%v{len(known)}"
            text = f"{known[result]} = {text}"
        lines.append(text)
    return " ".join(lines)


def _generic_form(op: Op, operands: Sequence[str], known: dict[Value, str]) -> str:
    region = ""
    if op.body:
        names = [f"%e{at}" for at in range(len(op.arguments))]
        known |= dict(zip(op.arguments, names, strict=True))
        region = f" ({{ {_block(op.arguments, names)} {_lines(op.body, known)} }})"
    attributes = ", ".join(f"{name} = {value}" for name, value in op.attributes.items())
    takes, gives = (", ".join(str(value.type) for value in values) for values in (op.operands, op.results))
    return f'"{op.name}"({", ".join(operands)}){region} {{{attributes}}} : ({takes}) -> ({gives})'
