"""A module's entry function, and the module as text that any release of IREE reads."""

import textwrap
from contextlib import suppress
from pathlib import Path

from tilegauge.ir.ops import Op, bindings, parse
from tilegauge.ir.reading.nesting import parse_foreign

FUNCTIONS = ("func.func", "util.func")
_WITH_OWN_BODY = ("linalg.generic", "linalg.map", "linalg.reduce")


def entry_of(module: Op, name: str) -> Op | None:
    """Returns the function that does the work of a call. An importer's is the asynchronous form of that name."""
    functions = module.symbols(*FUNCTIONS)
    function = functions.get(f"{name}$async") or functions.get(name)
    return function if function and function.body else None


def public_functions(module: Op) -> list[str]:
    functions = module.symbols(*FUNCTIONS).items()
    public = (name for name, op in functions if op.body and op.string("sym_visibility") in (None, "public"))
    return [name for name in public if not name.endswith("$async")]


def inner_ops(function: Op) -> list[Op]:
    """Returns the ops at any depth, less those that end a block, and the body that a named op of linalg implies."""
    owners = (op for op in (function, *function.walk()) if op.name in _WITH_OWN_BODY or "linalg." not in op.name)
    return [op for owner in owners for block in owner.blocks for op in block[:-1]]


def located_text(module: Op) -> str:
    """Returns the module with its ops' locations, which tell the nodes that they come from."""
    return str(module.raw.get_asm(enable_debug_info=True))


def valid_text(module: Op) -> str | None:
    """Returns the text of an edited module, or None if the edit has broken a rule of some op."""
    with suppress(bindings().MLIRError):
        module.raw.verify()
        return located_text(module)
    return None


def read_text(source: Path) -> str:
    """Returns a file of text or bytecode with locations that name it. Raises UnreadableIr if it is no MLIR."""
    module = parse_foreign(source)
    name = bindings().StringAttr.get(source.name, module.raw.context)
    return located_text(module).replace('loc("-":', f"loc({name}:")


def plain_text(text: str) -> str:
    """Returns a module in few lines, and without the locations, which name the user's files and nodes."""
    module = parse(text)
    if "dense_resource<" in text:  # their data is printed only after a whole module
        return str(module.raw)
    lines = module.text().splitlines()
    return textwrap.dedent("\n".join(lines[1:-1] if lines[0] == "module {" else lines)) + "\n"
