"""The scenario of a file's function, once the compiler or the runtime has told what functions there are."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tilegauge.compiler.outline import Signature
from tilegauge.core.cases import Array, Case
from tilegauge.core.digest import content_digest, digest
from tilegauge.core.errors import TilegaugeError
from tilegauge.frontends import signature as signatures
from tilegauge.frontends.file_cases import cases_at_the_edges, ordinary_cases
from tilegauge.frontends.imported import Imported
from tilegauge.frontends.importer import FUNCTION, Graph
from tilegauge.frontends.mlir_file import Mlir
from tilegauge.frontends.scenario import Scenario, in_bf16
from tilegauge.frontends.tolerance import LOOSEST_NORM, Tolerance
from tilegauge.ir.ops import Op
from tilegauge.ir.program import Program
from tilegauge.ir.reading.interface import has_variables
from tilegauge.ir.reading.origins import own_flops
from tilegauge.ir.reading.usage import Usage, read_usage
from tilegauge.ir.sizes import fixed
from tilegauge.ir.types import TensorType, dtype_of, parse_type

# ONNX Runtime's Fourier transform loses about 3 roundoffs for each point of a length that is no power of two.
_SPECTRUM_ERROR = 1e-3


def _signature(imported: Imported, functions: Mapping[str, Signature], function: str) -> Signature:
    """What the compiler says of the function comes first, since its flags may change the types."""
    compiled, declared = functions[function], imported.declared.get(function.removesuffix("$async"))
    if imported.graph:
        return imported.declared[FUNCTION]
    if compiled.arguments is None and declared:
        return replace(compiled, arguments=declared.arguments, results=declared.results)
    return compiled


def file_scenario(
    imported: Imported, functions: Mapping[str, Signature], linalg: Op | None, runs: bool = True
) -> Scenario:
    """`linalg` is the source at the `abi` phase, if that is at hand. With `runs` false, inputs need not be known."""
    problem, graph = imported.problem, imported.graph
    try:
        function = signatures.choose_function(list(functions), problem.function)
        signature, usage = _signature(imported, functions, function), read_usage(linalg, function) if linalg else None
        given = imported.given_cases(signature) if runs else [Case("no inputs", (), None)]
        cases, axes = ordinary_cases(imported, signature, given, usage)
        expected = signatures.expected_values(signature.results, problem.expected_outputs)
        fed_back = signatures.fed_back_positions(signature, len(cases[0].inputs), problem.feed_back)
    except TilegaugeError as error:
        raise TilegaugeError(f"{problem.name}: {error}") from None
    tolerance, inputs = _tolerance(problem, signature, usage, graph), cases[-1].inputs
    scalars = frozenset(at for at, type in enumerate(signature.arguments or ()) if signatures.is_scalar(type))
    answer = tuple(map(tolerance.around, expected)) or None
    cases = [
        replace(case, expected=answer, scalars=scalars) for case in (given[:1] or cases[-1:] if expected else cases)
    ]
    if linalg and usage and not (expected or problem.inputs or tolerance.is_given):
        cases = [*cases[:-1], *cases_at_the_edges(imported, cases, usage, linalg), cases[-1]]

    facts = problem.fields()
    facts["function"] = function
    facts["inputs"] = "given" if problem.inputs or problem.cases or not inputs else "made up"
    facts["checked_against"] = "expected output" if expected else "default build"
    if graph:
        facts["op"] = "model"
        named = _named_sizes(graph, inputs)
        facts["dims"] = {name: size for name, size in named.items() if all(name != axis.name for axis in axes)}
    timed = tuple(case.shapes for case in cases if not case.only_checks)
    if axes:
        facts["open_dims"] = {axis.name: list(axis.values(timed)) for axis in axes}
    program = _program(imported.source, function, signature, inputs, usage)
    decoder = imported.decoder
    arrays = [*(array for case in cases for array in case.inputs), *expected]
    data = [digest(array.shape, array.dtype.name, array.tobytes()) for array in arrays]
    parameters = [(scope, content_digest(path)) for scope, path in imported.parameters]
    scenario = Scenario(
        replace(program, flags=imported.flags, timed_shapes=timed if axes else (), weights_file=imported.weights),
        digest(content_digest(imported.source), function, data, problem.rtol, problem.atol, *parameters),
        facts,
        cases.copy,
        tolerance=tolerance,
        usage=usage,
        framework=graph.framework if graph else None,
        nodes=graph.nodes if graph else None,
        parameters=imported.parameters,
        fed_back=tuple(pair for pair in fed_back if not decoder or pair not in decoder.cache),
        open_axes=tuple(axes),
        decoder=decoder,
        device_io=problem.device_io,
        signature=signature,
        call_error=problem.call_error,
        changed_inputs=graph.changed_inputs if graph else (),
        has_state=graph.has_state if graph else bool(linalg and has_variables(linalg)),
    )
    return in_bf16(scenario) if problem.in_bf16 else scenario


def _named_sizes(graph: Graph, inputs: Sequence[Array]) -> dict[str, int]:
    pairs = (pair for at, port in enumerate(graph.inputs) for pair in zip(port.sizes, inputs[at].shape, strict=False))
    return {name: size for name, size in pairs if isinstance(name, str) and name}


def _result_types(signature: Signature) -> list[TensorType]:
    declared = filter(None, map(parse_type, signature.results or ()))
    return [TensorType(tuple(size or 0 for size in shape), dtype) for shape, dtype in declared]


def _tolerance(problem: Mlir, signature: Signature, usage: Usage | None, graph: Graph | None) -> Tolerance:
    roundoff = max([usage.roundoff if usage else 0.0, *(type.dtype.roundoff for type in _result_types(signature))])
    tolerance = Tolerance(problem.rtol, problem.atol, roundoff, is_quantized=bool(usage and usage.is_quantized))
    if usage and usage.may_round:
        # Only one side may round the activations to bytes, which moves a deep model by a few percent.
        tolerance = replace(tolerance, is_quantized=True, norm=LOOSEST_NORM)
    if graph:
        has_spectrum = any(node.op in ("DFT", "STFT") for node in (graph.nodes or {}).values())
        return replace(tolerance, reference_error=_SPECTRUM_ERROR) if has_spectrum else tolerance
    variance = sum(
        op.calls * fixed(op.loops.depth) * op.loops.result.dtype.roundoff**2 for op in signature.contractions
    )
    return replace(tolerance, has_model_bound=False, reduction_variance=variance)


def _program(
    source: Path, function: str, signature: Signature, inputs: Sequence[Array], usage: Usage | None
) -> Program:
    dilutions = usage.dilutions if usage else {}
    largest = max(signature.contractions, key=lambda op: op.calls * fixed(op.loops.flops), default=None)
    flops = (
        sum(op.calls * own_flops(fixed(op.loops.flops), op.places, dilutions) for op in signature.contractions) or None
    )
    arguments = tuple(TensorType(array.shape, dtype_of(array)) for array in inputs)
    loops, match = (largest.loops, largest.match) if largest else (None, None)
    return Program(source, function, arguments, tuple(_result_types(signature)), loops, flops, match, signature.kernels)
