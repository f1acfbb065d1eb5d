"""The types that a source's functions take and give, as its author declared them."""

import re
from typing import NamedTuple

from tilegauge.ir.ops import Op, Type, Value
from tilegauge.ir.reading.open_shapes import body_of, cache_layout_of, inputs_of

_TORCH_SCALARS = {"!torch.int": "i64", "!torch.float": "f64", "!torch.bool": "i1"}


class Interface(NamedTuple):
    """Types are spelled as MLIR's own tensors and scalars are."""

    arguments: tuple[str, ...]
    results: tuple[str, ...]


def read_interfaces(module: Op) -> dict[str, Interface]:
    """Returns each function's interface, by name. One with a type that cannot be told is left out."""
    functions, interfaces = module.symbols("func.func", "util.func"), {}
    for name, function in functions.items():
        # In a module that IREE has begun to lower, it is the asynchronous form that shows the types.
        body = body_of(module, name) or function
        arguments = tuple(map(_argument_type, inputs_of(body)[: len(inputs_of(function))]))
        results = tuple(_spelled(str(type)) for type in function.raw_attribute("function_type").value.results)
        if body.body and not any(type.startswith("!") for type in arguments):
            interfaces[name] = Interface(arguments, results)
    return interfaces


def exported_types(module: Op, function: str) -> list[Type]:
    """Returns the types of the tensors that a function hands over, once IREE has begun to lower it."""
    body, layout = body_of(module, function), cache_layout_of(module, function)
    if not body or not layout:
        return [op.operands[0].type for op in body.walk("hal.tensor.export")] if body else []
    # A decoder's `step` hands an input on as it came, and may have further results.
    count = len(module.symbols("util.func")[function].body[-1].operands)
    views = body.body[-1].operands[:count]
    imports = {op.operands[0]: op.results[0] for op in body.walk("hal.tensor.import")}
    return [view.producer.operands[0].type if view.producer else imports[view].type for view in views]


def has_variables(module: Op) -> bool:
    """Says whether a function stores to a global, and so can leave something for the next call."""
    return any(any(function.walk("util.global.store")) for function in module.symbols("util.func").values())


def _argument_type(value: Value) -> str:
    imports = [user for user in value.users if user.name == "hal.tensor.import"]
    return _spelled(str(imports[0].results[0].type if imports else value.type))


def _spelled(type: str) -> str:
    # The bindings have no classes for PyTorch's types.
    if found := re.fullmatch(r"!torch\.v?tensor<\[(.*)\], ?(.*)>", type):
        return f"tensor<{'x'.join([*filter(None, found[1].split(',')), found[2]])}>"
    return _TORCH_SCALARS.get(type, type)
