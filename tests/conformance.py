"""Takes the node tests of `onnx.backend.test` through `tilegauge.build`, and calls each delivered folder.

A build takes about a second however small its model is, so many tests are joined into one model, side by side.
"""

import re
import warnings
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnx.backend.test.loader
import onnxruntime
from fuzzing import caller
from fuzzing.child import Crashed, Hung
from fuzzing.examiner import delivered
from onnx.reference import ReferenceEvaluator

from tilegauge import TilegaugeError
from tilegauge.frontends.onnx.attribute_inputs import attribute_inputs
from tilegauge.frontends.onnx.prepare import prepared

LEAST_PASSED = 0.97
_MOST_TESTS, _MOST_NODES = 60, 600  # of one joined model


class Status(StrEnum):
    PASSED = "passed"
    REFUSED = "refused"  # `build` delivered nothing, and said why
    WRONG = "wrong"  # a delivered folder gave another answer, or none
    DISPUTED = "disputed"  # it gave ONNX Runtime's answer or the exact one, and that is not the test's


@dataclass(frozen=True)
class NodeTest:
    name: str
    model: onnx.ModelProto
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]
    rtol: float
    atol: float

    @property
    def feed(self):
        return {value.name: x for value, x in zip(self.model.graph.input, self.inputs, strict=True)}

    @property
    def has_strings(self):
        return any(x.dtype.kind in "OU" for x in (*self.inputs, *self.outputs))

    def mismatch(self, outputs):
        """Judges as ONNX's own runner does. Returns what is wrong, or nothing."""
        for at, (got, wanted) in enumerate(zip(outputs, self.outputs, strict=True)):
            if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
                return f"output {at} is {got.dtype}{list(got.shape)}, and not {wanted.dtype}{list(wanted.shape)}"
            if "float" in wanted.dtype.name:
                rtol = max(self.rtol, 2**-6) if wanted.dtype.name == "bfloat16" else self.rtol
                agree = np.isclose(got.astype(float), wanted.astype(float), rtol, self.atol, equal_nan=True)
            else:
                agree = got == wanted
            if not np.all(agree):
                return f"output {at} has {got[~agree].flat[0]} for {wanted[~agree].flat[0]}"
        return ""


def _array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


@cache
def node_tests():
    """Returns those whose inputs and outputs are all tensors, by name. No run repeats a random op's answer."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        cases = onnx.backend.test.loader.load_model_tests(kind="node")
    tests = {}
    for case in (case for case in cases if not case.name.startswith("test_bernoulli")):
        model = case.model or onnx.load(Path(case.model_dir, "model.onnx"))
        if all(value.type.HasField("tensor_type") for value in (*model.graph.input, *model.graph.output)):
            inputs, outputs = (list(map(_array, values)) for values in _first_data_set(case))
            tests[case.name] = NodeTest(case.name, model, inputs, outputs, case.rtol, case.atol)
    return tests


def _first_data_set(case):
    """Older releases of ONNX keep the data in files."""
    if case.data_sets:
        return case.data_sets[0]
    folder = Path(case.model_dir, "test_data_set_0")
    return [map(onnx.load_tensor, sorted(folder.glob(f"{kind}_*.pb"))) for kind in ("input", "output")]


def _onnx_runtime_outputs(test):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    with suppress(Exception):
        session = onnxruntime.InferenceSession(test.model.SerializeToString(), options)
        return session.run(None, test.feed)
    return None


def _exact_outputs(test):
    """Returns what ONNX's own evaluator gives with every float in f64, rounded once at the end."""
    model, narrow = onnx.ModelProto.FromString(test.model.SerializeToString()), (np.float16, np.float32)
    for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
        if attribute.name == "to" and onnx.helper.tensor_dtype_to_np_dtype(attribute.i) in narrow:
            attribute.i = onnx.TensorProto.DOUBLE
        elif attribute.HasField("t") and (constant := _array(attribute.t)).dtype in narrow:
            attribute.t.CopyFrom(onnx.numpy_helper.from_array(constant.astype(float)))
    feed = {name: x.astype(float) if x.dtype in narrow else x for name, x in test.feed.items()}
    with suppress(Exception):
        outputs = ReferenceEvaluator(model).run(None, feed)
        return [x.astype(wanted.dtype) for x, wanted in zip(outputs, test.outputs, strict=True)]
    return None


def passes_in_onnx_runtime(test):
    outputs = _onnx_runtime_outputs(test)
    return outputs is not None and not test.mismatch(outputs)


def judged(test, outputs):
    if not (fault := test.mismatch(outputs)):
        return Status.PASSED, ""
    others = (other for other in (_onnx_runtime_outputs(test), _exact_outputs(test)) if other is not None)
    is_disputed = any(not replace(test, outputs=other).mismatch(outputs) for other in others)
    return Status.DISPUTED if is_disputed else Status.WRONG, fault


def in_groups(tests):
    """Returns lists of tests that can be joined."""
    groups = defaultdict(lambda: [[]])
    for test in tests:
        own = groups[tuple(sorted((one.domain, one.version) for one in test.model.opset_import))]
        if len(own[-1]) == _MOST_TESTS or sum(len(one.model.graph.node) for one in own[-1]) > _MOST_NODES:
            own.append([])
        own[-1].append(test)
    return [group for own in groups.values() for group in own]


def joined(tests):
    """Returns one model, in which the names of the third test start with `t2_`."""
    model = onnx.helper.make_model(onnx.GraphProto(name="joined"), opset_imports=tests[0].model.opset_import)
    model.ir_version = max(4, *(test.model.ir_version for test in tests))
    for number, test in enumerate(tests):
        graph = onnx.GraphProto.FromString(test.model.graph.SerializeToString())
        _rename(graph, f"t{number}_")
        for field in ("node", "input", "output", "initializer", "value_info"):
            getattr(model.graph, field).extend(getattr(graph, field))
    return model


def _rename(graph, prefix):
    for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
        value.name = prefix + value.name
    for number, node in enumerate(graph.node):
        node.name = f"{prefix}{graph.name[:8]}{number}"
        for names in (node.input, node.output):
            names[:] = [name and prefix + name for name in names]
        for attribute in (attribute for attribute in node.attribute if attribute.HasField("g")):
            _rename(attribute.g, prefix)


def refusal_of(test):
    """Returns why the import declines a test, if it does. That takes no compile, and spares a joined model's."""
    pins = {test.model.graph.input[at].name: test.inputs[at].tolist() for at in attribute_inputs(test.model)}
    with TemporaryDirectory() as scratch:
        onnx.save(test.model, path := Path(scratch, "model.onnx"))
        try:
            prepared(path, [x.shape for x in test.inputs], pins)
        except TilegaugeError as error:
            return str(error)
    return ""


def outcomes(tests, process):
    """Returns each test's status and reason, by name. `process` is a `Child`, which calls the folders."""
    refusals = {test.name: refusal_of(test) for test in tests}
    found = {name: (Status.REFUSED, reason) for name, reason in refusals.items() if reason}
    return found | _built_together([test for test in tests if test.name not in found], process)


def _built_together(tests, process):
    """A test fails only by a build of it alone."""
    if not tests:
        return {}
    model = joined(tests)
    feed = dict(zip((value.name for value in model.graph.input), (x for one in tests for x in one.inputs), strict=True))
    with TemporaryDirectory() as scratch:
        onnx.save(model, path := Path(scratch, "model.onnx"))
        built, folder = delivered(path, scratch, cases=[feed] if feed else [])
        reply = _called(process, folder, feed) if folder else caller.Reply(error=built.reason)
    if not reply.error:
        outputs = iter(reply.outputs.values())
        return {test.name: judged(test, [next(outputs) for _ in test.outputs]) for test in tests}
    if len(tests) == 1:
        return {tests[0].name: (Status.WRONG if folder else Status.REFUSED, reply.error)}
    blamed = _blamed(tests, reply.error)
    rest = [test for test in tests if test.name not in blamed]
    parts = [*([test] for test in tests if test.name in blamed), rest] if blamed else [tests[::2], tests[1::2]]
    return {name: outcome for part in parts for name, outcome in _built_together(part, process).items()}


def _called(process, folder, feed):
    try:
        error = process.call(caller.load, folder)
        return caller.Reply(error=error) if error else process.call(caller.call, feed)
    except (Crashed, Hung) as error:
        return caller.Reply(error=str(error))


def _blamed(tests, reason):
    """Returns the names of the tests whose nodes or outputs a joined model's failure names."""
    owners = [test.name for test in tests for _ in test.outputs]
    by_output = {owners[int(at)] for at in re.findall(r"output (\d+)", reason) if int(at) < len(owners)}
    return by_output | {tests[int(at)].name for at in re.findall(r"\bt(\d+)_", reason) if int(at) < len(tests)}
