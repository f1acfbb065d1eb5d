"""One build of a model that holds every option of every layer, and whose further arguments say which of them run.

Any mix of precisions then costs a call and no compile, and has the real kernels with their real weights.
"""

from collections.abc import Sequence
from dataclasses import replace

from tilegauge.compiler.build import Binary, Build
from tilegauge.compiler.rewrites import Swap
from tilegauge.ir.ops import Op
from tilegauge.precision.choice import Choice, Options
from tilegauge.targets.plans import Plan, PlanSpace

MOST_BRANCHES = 500  # the time that IREE takes over a function grows with the square of their number
_ENTRY = "tilegauge_switched"


def switched_build(space: PlanSpace, float_plan: Plan, float_binary: Binary, options: Options) -> Build:
    """Returns a build whose function takes the model's inputs, and then the `switches` of a choice."""
    swaps = {}
    for number, (layer, own) in enumerate(options.items()):
        ways = [space.swap_at(layer, one.config, f"switched_{number}_{at}") for at, one in enumerate(own)]
        swaps[layer] = _branching(number, ways)
    model = float_binary.ir("abi").symbols("util.func")[float_binary.function.removesuffix("$async")]
    layer, first = next(iter(swaps.items()))
    symbols = {**first.symbols, _ENTRY: _entry(model, len(swaps))}
    swaps[layer] = replace(first, symbols=symbols, wrapped=model.attributes["sym_name"])
    return replace(space.build_with(float_plan, swaps), function=_ENTRY, is_only_run=True)


def switches(choice: Choice, options: Options) -> list[int]:
    """Returns the number of each layer's option."""
    precisions = {layer: [option.precision for option in own] for layer, own in options.items()}
    return [own.index(choice[layer].precision) if layer in choice else 0 for layer, own in precisions.items()]


def _branching(number: int, ways: Sequence[Swap]) -> Swap:
    """Returns a layer's function, which calls one of the ways to compute it."""
    match, name, switch = ways[0].match, f"switched_{number}", f"switch_{number}"
    result, types = match.result_type, ", ".join(map(str, match.arguments))
    names = ", ".join(f"%x{at}" for at in range(len(match.arguments)))
    declared = ", ".join(f"%x{at}: {type}" for at, type in enumerate(match.arguments))

    def call(at: int) -> str:
        return f"%y{at} = util.call @{ways[at].name}({names}) : ({types}) -> {result}"

    body, value = call(0), "%y0"
    for at in range(1, len(ways)):
        body = f"""%n{at} = arith.constant {at} : i32
%is{at} = arith.cmpi eq, %switch, %n{at} : i32
%z{at} = scf.if %is{at} -> {result} {{
{call(at)}
scf.yield %y{at} : {result}
}} else {{
{body}
scf.yield {value} : {result}
}}"""
        value = f"%z{at}"
    function = f"""util.func private @{name}({declared}) -> {result} {{
%switch = util.global.load @{switch} : i32
{body}
util.return {value} : {result}
}}
"""
    symbols = {symbol: text for way in ways for symbol, text in way.symbols.items()}
    globals = {symbol: text for way in ways for symbol, text in way.globals.items()}
    globals[switch] = f"util.global private mutable @{switch} : i32"
    return Swap(name, match, "switched", {**symbols, name: function}, globals=globals)


def _entry(model: Op, count: int) -> str:
    """Returns a function that sets so many switches, and then calls the model's."""
    type, symbol = model.raw_attribute("function_type").value, model.attributes["sym_name"]
    takes, gives = (", ".join(map(str, types)) for types in (type.inputs, type.results))
    declared = [f"%x{at}: {own}" for at, own in enumerate(type.inputs)] + [f"%s{at}: i32" for at in range(count)]
    stores = "\n".join(f"util.global.store %s{at}, @switch_{at} : i32" for at in range(count))
    inputs = ", ".join(f"%x{at}" for at in range(len(type.inputs)))
    outputs = ", ".join(f"%y{at}" for at in range(len(type.results)))
    return f"""util.func private @{symbol}({takes}) -> ({gives})
util.func public @{_ENTRY}({", ".join(declared)}) -> ({gives}) {{
{stores}
{outputs} = util.call @{symbol}({inputs}) : ({takes}) -> ({gives})
util.return {outputs} : {gives}
}}
"""
