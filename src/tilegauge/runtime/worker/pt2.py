"""Reads a .pt2 file without running anything that it holds.

`torch.export.load` unpickles parts of the archive, loads its compiled libraries, evaluates its sizes, imports modules
that it names, and writes its names and guards into Python code. Here only the graph and plain tensors are read, and
each text of the graph must first be seen to be what it stands for.
"""

import ast
import io
import json
import os
import pickle
import re
from collections.abc import Iterator
from typing import Any

AXIS_NAMES = "axis_names.json"  # an extra file of ours, with the user's names for the open axes of all inputs
_GRAPH = "models/model.json"
# Names become Python's own, and the paths of tensors stand between quotes.
_NAME = re.compile(r"[\w ./@+-]*")
_PATH = re.compile(r"""(?!.*\b__\w+__\b)[^'"\\\x00-\x1f]*""")
_PATH_FIELDS = ("parameter_name", "buffer_name", "tensor_constant_name", "fqn")
_TEXT_FIELDS = ("nn_module_stack", "torch_version")  # never part of any code
_OPERATOR = re.compile(
    r"""torch\.ops\.(aten|prims|quantized_decomposed)\.(?!(from_file|save)\.)\w+\.(?!_)\w+
    | torch\.ops\.higher_order\.(cond|while_loop|map_impl|scan|associative_scan|flex_attention|hints_wrapper
        |invoke_subgraph|with_effects|auto_functionalized(_v2)?|wrap_with_(set_grad_enabled|autocast))
    | _operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|abs|[lr]shift|[lg][te]|eq|ne|and_|or_|not_)
    | math\.(ceil|floor|trunc) | torch\._?sym_\w+
    | torch\._functorch\.predispatch\.(_(add|remove)_batch_dim|_vmap_(in|de)crement_nesting|lazy_load_decompositions)
    """,
    re.VERBOSE,
)
_FOREIGN_OP = re.compile(r"torch\.ops\.(?!aten\.)[\w.]{1,99}")
_SYMBOL = re.compile(r"[a-z]{1,3}\d+|oo|int_oo|true|false")
_NUMBER = re.compile(r"-?[\d.]+(e[+-]?\d+)?")
_GUARD_FUNCTION = re.compile(
    r"L\[.*\.(size|stride|storage_offset)|math\.\w+|torch\._?sym_\w+|min|max|abs|round|int|float"
)
_ARITHMETIC = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Tuple, ast.Subscript)
_SAFE_DEFAULTS = ("list", "dict", "set", "int", "float")  # of a defaultdict


class NeedsCode(ValueError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"no code of a model's file is run, and {cause}")


class ForeignOps(NeedsCode):
    def __init__(self, ops: list[tuple[str, str]]) -> None:
        """Each op's name comes after that of its layer."""
        super().__init__(f"its target {_short(ops[0][1])} is none of PyTorch's own ops on tensors")
        self.ops = ops


def load_program(path: str | os.PathLike[str]) -> Any:
    """Returns the file's `ExportedProgram`, with `axis_names`. Raises `NeedsCode` if only its own code can make it."""
    import torch
    from torch._export.serde import schema, serialize
    from torch.export.pt2_archive import PT2ArchiveReader, _package

    with open(path, "rb") as stream:
        try:
            archive = PT2ArchiveReader(stream)
        except RuntimeError:
            raise ValueError("it is no archive of an exported program") from None
        names = archive.get_file_names()
        if _GRAPH not in names:
            if any(name.startswith("data/aotinductor/") for name in names):
                raise NeedsCode("it holds only what AOTInductor compiled")
            raise ValueError("it holds no exported program")

        def tensors(kind: str, load: Any) -> Any:
            if (older := f"data/{kind}/model.pt") in names:
                return _unpickled(archive.read_bytes(older), f"its {kind}")
            payloads = json.loads(archive.read_bytes(f"data/{kind}/model_{kind}_config.json"))["config"]
            for name, payload in payloads.items():
                if payload["use_pickle"] or not payload["path_name"].startswith(("weight_", "tensor_")):
                    raise NeedsCode(f"{_short(name)} is a pickled object")
            return load(archive, "model")

        graph = json.loads(archive.read_bytes(_GRAPH), object_hook=_without_notes)
        if ops := list(_foreign_ops(graph["graph_module"]["graph"]["nodes"])):
            raise ForeignOps(ops)
        _check(graph)
        _keep_only_tensors(graph["graph_module"])
        program = serialize.ExportedProgramDeserializer().deserialize(
            serialize._dict_to_dataclass(schema.ExportedProgram, graph),
            tensors("weights", _package._load_state_dict),
            tensors("constants", _package._load_constants),
        )
        examples = _examples(program, archive.read_bytes("data/sample_inputs/model.pt"))
        axes = json.loads(archive.read_bytes(f"extra/{AXIS_NAMES}")) if f"extra/{AXIS_NAMES}" in names else {}
    _check({"axis_names": list(axes.values())})
    program.axis_names = {int(axis): str(name) for axis, name in axes.items()}
    program.example_inputs = torch.utils._pytree.tree_unflatten(examples, program.call_spec.in_spec)
    return program


def _unpickled(data: bytes, what: str) -> Any:
    """Takes only tensors, numbers, texts and Python's own containers."""
    import torch

    try:
        content = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True) if data else {}
    except pickle.UnpicklingError:
        raise NeedsCode(f"{what} are pickled objects") from None
    if not isinstance(content, dict | tuple):  # PyTorch would unpickle bytes once more
        raise NeedsCode(f"{what} are pickled objects")
    return content


def _examples(program: Any, data: bytes) -> list[Any]:
    """Returns the example inputs. Where they are more than plain tensors, zeros of their shapes stand for them.

    PyTorch checks the sizes of a call in full only if the program has some.
    """
    import torch
    from torch.utils import _pytree as pytree

    specs = zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True)
    declared = [node.meta["val"] for spec, node in specs if spec.kind.name == "USER_INPUT"]
    try:
        saved = pytree.tree_leaves(_unpickled(data, "its examples"))
    except NeedsCode:
        saved = []
    saved = list(filter(torch.is_tensor, saved))
    if len(saved) == len(declared):
        return saved

    def zeros(value: Any) -> Any:
        sizes = [size if isinstance(size, int) else size.node.hint or 0 for size in value.shape]
        return torch.zeros((), dtype=value.dtype).expand(sizes)

    return list(pytree.tree_map_only(torch.Tensor, zeros, declared))


def _keep_only_tensors(module: dict[str, Any]) -> None:
    """Takes the constant inputs, which the graph no longer reads, and the outputs that are None out of a signature."""
    graph, signature, call = module["graph"], module["signature"], module["module_call_graph"][0]["signature"]
    for side, tree in (("input", "in_spec"), ("output", "out_spec")):
        kept, is_kept = [], []
        for spec, value in zip(signature[f"{side}_specs"], graph[f"{side}s"], strict=True):
            is_dropped = "constant_input" in spec or "as_none" in value
            if is_dropped or f"user_{side}" in spec:
                is_kept.append(not is_dropped)
            if not is_dropped:
                kept.append((spec, value))
        signature[f"{side}_specs"], graph[f"{side}s"] = [spec for spec, _ in kept], [value for _, value in kept]
        protocol, root = json.loads(call[tree])
        call[tree] = json.dumps([protocol, _plain_tree(root, iter(is_kept))])


def _plain_tree(tree: dict[str, Any], is_kept: Iterator[bool]) -> dict[str, Any]:
    """Returns the tree in Python's own containers, so that no library has to be imported to read it.

    A `ModelOutput` becomes a dictionary. An empty tuple holds the place of each leaf that is not kept.
    """
    as_tuple = {"type": "builtins.tuple", "context": "null"}
    if tree["type"] is None:
        return tree if next(is_kept) else tree | as_tuple
    tree = tree | {"children_spec": [_plain_tree(child, is_kept) for child in tree["children_spec"]]}
    if tree["type"].startswith(("builtins.", "collections.", "torch.")):
        return tree
    keys = json.loads(tree["context"] or "null")
    has_keys = isinstance(keys, list) and [type(key) for key in keys] == [str] * len(tree["children_spec"])
    return tree | ({"type": "builtins.dict"} if has_keys else as_tuple)


def _without_notes(record: dict[str, Any]) -> dict[str, Any]:
    """Of a node's metadata, only its modules are needed."""
    if "metadata" in record and ("target" in record or "module_call_graph" in record):
        record["metadata"] = {key: text for key, text in record["metadata"].items() if key == "nn_module_stack"}
    return record


def _short(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def _texts(value: Any, fields: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yields each text in a JSON value, with the keys that lead to it."""
    if isinstance(value, str):
        yield fields, value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, fields)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _texts(item, (*fields, key))


def _foreign_ops(nodes: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    """Yields the layer and the name of each op that a library has added. Those in subgraphs are left to `_check`."""
    for node in nodes:
        if _FOREIGN_OP.fullmatch(node["target"]) and not _OPERATOR.fullmatch(node["target"]):
            innermost = node["metadata"].get("nn_module_stack", "").rpartition(";")[2]  # its key, path and class
            yield "".join(innermost.split(",")[1:2]), node["target"]


def _check(graph: Any) -> None:
    """A text in a field that is not known here must be a mere name."""
    for fields, text in dict.fromkeys(_texts(graph)):
        field = fields[-1]
        if field in ("target", "as_operator"):
            is_safe, cause = bool(_OPERATOR.fullmatch(text)), "is none of PyTorch's own ops on tensors"
        elif field == "expr_str":
            is_safe, cause = _is_size(text), "is no size"
        elif field == "guards_code":
            is_safe, cause = _is_guard(text), "is no condition on sizes"
        elif field in ("in_spec", "out_spec"):
            is_safe, cause = _is_plain_tree(json.loads(text)[1], field == "in_spec"), "is no plain tuple or dictionary"
        elif field in _TEXT_FIELDS or (
            field in ("as_string", "as_strings") and fields[-2] == "arg" and "nodes" in fields
        ):
            continue  # an op's argument is written with its `repr`
        else:
            is_safe, cause = bool((_PATH if field in _PATH_FIELDS else _NAME).fullmatch(text)), "is no name"
        if not is_safe:
            raise NeedsCode(f"its {field} {_short(text)} {cause}")


def _expression(text: str) -> ast.expr | None:
    try:
        return None if re.search(r'[#"\\\n\r]', text) else ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError):
        return None


def _is_arithmetic(node: ast.expr | None, is_leaf: Any) -> bool:
    """Says whether the expression has only operators and numbers, around the parts that `is_leaf` allows."""
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        return True
    if isinstance(node, _ARITHMETIC):
        operands = (child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr))
        return all(_is_arithmetic(operand, is_leaf) for operand in operands)
    return node is not None and bool(is_leaf(node))


def _is_size(text: str) -> bool:
    """SymPy evaluates this text, and any other that one of its classes is given."""
    import sympy  # type: ignore[import-untyped]
    from torch.utils._sympy import functions

    classes = {**vars(sympy), **vars(sympy.functions.elementary.piecewise), **vars(functions)}

    def is_leaf(node: ast.expr) -> bool:
        match node:
            case ast.Name(name):
                return bool(_SYMBOL.fullmatch(name))
            case ast.Call(ast.Name("Symbol" | "Float" as kind), [ast.Constant(str(word))], keywords):
                is_word = (_SYMBOL if kind == "Symbol" else _NUMBER).fullmatch(word)
                return bool(is_word) and all(_is_arithmetic(keyword.value, is_leaf) for keyword in keywords)
            case ast.Call(ast.Name(name), operands, []):
                is_class = isinstance(classes.get(name), type) and issubclass(classes[name], sympy.Basic)
                return is_class and all(_is_arithmetic(operand, is_leaf) for operand in operands)
        return False

    return _is_arithmetic(_expression(text), is_leaf)


def _is_guard(text: str) -> bool:
    """PyTorch runs this text at each call, with the inputs in `L`."""

    def is_leaf(node: ast.expr) -> bool:
        match node:
            case ast.Name(name):
                return name in ("L", "math", "inf")
            case ast.Constant(str(key)):
                return bool(_NAME.fullmatch(key))
            case ast.Attribute(owner, name):
                return not name.startswith("_") and _is_arithmetic(owner, is_leaf)
            case ast.Call(function, operands, []) if _GUARD_FUNCTION.fullmatch(name := ast.unparse(function)):
                parts = [function, *operands] if name.startswith("L") else operands
                return all(_is_arithmetic(part, is_leaf) for part in parts)
        return False

    return _is_arithmetic(_expression(text), is_leaf)


def _is_plain_tree(tree: dict[str, Any], is_of_inputs: bool) -> bool:
    """An enum or a defaultdict names a module, which PyTorch would import. The keys of inputs go into code."""
    context = tree["context"]
    if isinstance(context, dict):
        if context.get("default_factory_module") != "builtins" or context["default_factory_name"] not in _SAFE_DEFAULTS:
            return False
        context = context["dict_context"]
    elif context is not None and tree["type"] != "collections.namedtuple":
        context = json.loads(context)
    for fields, key in _texts(context):
        if fields or (is_of_inputs and not _NAME.fullmatch(key)):
            return False
    return all(_is_plain_tree(child, is_of_inputs) for child in tree["children_spec"])
