"""Says whether a reply to a feed is right, by ONNX Runtime. These run in a `Child`, since it crashes on some feeds."""

import warnings
from contextlib import suppress
from functools import cached_property

import numpy as np
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from fuzzing.judge import Verdict, settled_difference
from fuzzing.nodes import Refused, Session, SingleNode, opset_of
from fuzzing.semantics import nudged_outputs, why_refusable, why_undefined

_TAKE_NO_EMPTY_TENSOR = ("Attention", "ConvTranspose")  # nor does the reference evaluator
_loaded = {}


def load(model, cases):
    _loaded["reference"] = Reference(model, cases)


def verdict(feed, reply):
    return _loaded["reference"].verdict(feed, reply)


def values(arrays):
    return _loaded["reference"].values(arrays)


class Reference:
    def __init__(self, model, cases):
        graph, self._model, self._session = model.graph, model, Session(model)
        constants = {one.name: one for one in graph.initializer}
        self._constants = {name: numpy_helper.to_array(one) for name, one in constants.items()}
        self._names, self._rng = [output.name for output in graph.output], np.random.default_rng(0)
        self._nodes, known = [], self._constants | cases[0]
        for node in graph.node:
            self._nodes.append(SingleNode(node, known, constants, opset_of(model)))
            known |= self._nodes[-1].run(known)
        self._built_values = list(map(self.values, cases))

    def values(self, arrays):
        """Returns every value of the graph, as far as ONNX Runtime gets."""
        known = self._constants | arrays
        with suppress(Refused):
            for single in self._nodes:
                known |= single.run(known)
        return known

    def verdict(self, feed, reply):
        known = self.values(feed.arrays)
        ran = [single.node for single in self._nodes if single.outputs[0] in known]
        if reply.error and not reply.is_value_error:
            return Verdict(f"it raises {reply.error}")
        if len(ran) < len(self._nodes):
            return self._of_refused(self._nodes[len(ran)], known, reply)
        if reply.error:
            reasons = [feed.may_raise, *(why_refusable(node, known, self._built_values) for node in ran)]
            if reason := next(filter(None, reasons), ""):
                return Verdict(allowance=f"raised: {reason}")
            return Verdict(f"ONNX Runtime answers, and it raises {reply.error}")
        if reason := next(filter(None, (why_undefined(node, known) for node in ran)), ""):
            return Verdict(allowance=f"not compared: {reason}")
        return Verdict(self._difference(feed.arrays, known, reply.outputs))

    def _of_refused(self, single, known, reply):
        """The reply must be an error too, unless it is ONNX Runtime's kernel that falls short of the op."""
        if reply.error:
            return Verdict()
        node = single.node
        try:
            single.run(known)
        except Refused as refusal:
            message = " ".join(str(refusal).split()).rpartition("Status Message:")[2].strip()
        is_short_mask = "inconsistent total_sequence_length" in message and _evaluated(single, known)  # ONNX pads it
        if is_short_mask or "not currently supported" in message:
            return Verdict(allowance="not compared: ONNX Runtime's kernel lacks the case")
        has_empty = any(not known[name].size for name in node.input if name)
        says_nothing = not any(output.size for output in reply.outputs.values())
        if has_empty and (
            node.domain or node.op_type in _TAKE_NO_EMPTY_TENSOR or says_nothing or _evaluated(single, known)
        ):
            return Verdict(allowance="not compared: ONNX Runtime's kernel takes no empty tensor")
        return Verdict(f"it answers, and ONNX Runtime's {node.op_type} refuses: {message[-200:]}")

    def _difference(self, arrays, known, ours):
        # Between nodes, ONNX Runtime keeps f16 in f32 where it can. Both are right.
        answers = [self._whole(self._session, arrays), {name: known[name] for name in self._names}]
        computed = (array for name, array in known.items() if name not in self._constants and array.dtype.kind == "f")
        if has_edges := not all(np.isfinite(array).all() for array in computed):
            answers.append(self._optimized and self._whole(self._optimized, arrays))
        return settled_difference(ours, list(filter(None, answers)), lambda: self._nudged_run(arrays, has_edges))

    @cached_property
    def _optimized(self):
        with suppress(Refused):
            return Session(self._model, optimizes=True)

    def _whole(self, session, arrays):
        with suppress(Refused):
            return dict(zip(self._names, session.run(arrays), strict=True))

    def _nudged_run(self, arrays, has_edges):
        known = self._constants | arrays
        with suppress(Refused):
            for single in self._nodes:
                outputs = nudged_outputs(self._rng, single, known, has_edges)
                if has_edges and self._rng.random() < 0.15:
                    outputs = _with_their_edges(outputs, _evaluated(single, known))
                known |= outputs
            return {name: known[name] for name in self._names}


def _evaluated(single, known):
    """Returns the node's outputs by ONNX's reference evaluator, or None if that has none."""
    with suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        outputs = ReferenceEvaluator(single.model).run(None, {name: known[name] for name in single.inputs})
        return dict(zip(single.outputs, map(np.asarray, outputs), strict=True))


def _with_their_edges(outputs, theirs):
    """Takes the reference evaluator's elements where it and ONNX Runtime differ on what is a number."""
    mixed = dict(outputs)
    for name, own in outputs.items():
        if theirs and own.dtype.kind == "f" and theirs[name].shape == own.shape:
            mixed[name] = np.where(np.isfinite(own) & np.isfinite(theirs[name]), own, theirs[name]).astype(own.dtype)
    return mixed
