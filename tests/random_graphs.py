"""Seeded small ONNX graphs over the common ops, types and attributes, and an independent opinion on each verdict."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import tilegauge

INPUT_TYPES = ["float32"] * 6 + ["float16"] * 2 + ["float64", "uint8", "int8", "int32", "int64"]
SMOOTH = (
    "Relu Sigmoid Tanh Exp Log Sqrt Erf Softplus Softsign LeakyRelu Elu Selu HardSigmoid HardSwish Mish Reciprocal Sin"
)
onnxruntime.set_default_logger_severity(4)


class Graph:
    """Each method adds nodes after `last`, which always has four axes."""

    def __init__(self, rng):
        self.rng, self.nodes, self.weights = rng, [], []
        self.dtype, self.shape, self.last = np.dtype(self.pick(INPUT_TYPES)), (1, *rng.integers(3, 10, 3).tolist()), "x"
        self.inputs = {"x": (self.dtype, self.shape, None)}  # the last is an index's limit

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def constant(self, values, dtype=None):
        name = f"w{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(np.asarray(values).astype(dtype or self.dtype), name))
        return name

    def random(self, *shape):
        if self.dtype.kind == "f":
            return self.constant(self.rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:])))
        return self.constant(self.rng.integers(1, 9, shape))

    def add(self, op, *inputs, first=None, **attributes):
        name = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, [first or self.last, *inputs], [name], **attributes))
        self.last = name

    def smooth(self):
        self.add(self.pick(SMOOTH.split()))

    def stepped(self):
        self.add(self.pick(["Abs", "Neg", "Sign", "Floor", "Ceil", "Round"]))

    def binary(self):
        op = self.pick(["Add", "Sub", "Mul", "Div", "Max", "Min", "Mod"])
        self.add(op, self.random(self.shape[-1]), **({"fmod": 1} if op == "Mod" and self.dtype.kind == "f" else {}))

    def clip(self):
        self.add("Clip", self.constant(0), self.constant(self.pick([1, 6, 100])))

    def choose(self):
        value = self.last
        self.add(self.pick(["Greater", "Less"]), self.constant(self.pick([0, 3])))
        self.add("Where", value, self.random(self.shape[-1]))

    def matmul(self):
        self.add("MatMul", self.random(self.shape[-1], int(self.rng.integers(2, 20))))

    def window(self):
        size, pad = self.pick([1, 2, 3]), self.pick([0, 1])
        return {"kernel_shape": [size] * 2, "strides": [self.pick([1, 2])] * 2, "pads": [pad] * 4}

    def conv(self):
        window, groups = self.window(), self.pick([1, 1, self.shape[1]])
        weights = self.random(2 * groups, self.shape[1] // groups, *window["kernel_shape"])
        self.add("Conv", weights, self.random(2 * groups), group=groups, dilations=[self.pick([1, 2])] * 2, **window)

    def pool(self):
        extra = self.pick([{}, {"count_include_pad": 0}, {"count_include_pad": 1}])
        self.add("AveragePool" if extra else "MaxPool", ceil_mode=self.pick([0, 1]), **self.window(), **extra)

    def normalize(self):
        op = self.pick(["Softmax", "LogSoftmax", "LayerNormalization"])
        self.add(op, *([self.random(self.shape[-1])] if op.startswith("Layer") else []), axis=self.pick([-1, -1, 1]))

    def reduce(self):
        op = self.pick(["Sum", "Mean", "Max", "Min", "L2", "LogSumExp"])
        self.add(f"Reduce{op}", self.constant([self.pick([1, 2, 3])], np.int64))

    def argmax(self):
        self.add(self.pick(["ArgMax", "ArgMin"]), axis=self.pick([1, 3]), select_last_index=self.pick([0, 1]))

    def accumulate(self):
        self.add("CumSum", self.constant(3, np.int64), exclusive=self.pick([0, 1]), reverse=self.pick([0, 1]))

    def transpose(self):
        self.add("Transpose", perm=[0, *self.rng.permutation([1, 2, 3]).tolist()])

    def slice(self):
        bounds = self.pick([(1, 99, 3, 1), (0, -1, 2, 2), (-1, -99, 3, -1)])
        self.add("Slice", *(self.constant([bound], np.int64) for bound in bounds))

    def pad(self):
        widths = self.constant([0, 0, 1, 0, 0, 0, 2, 1], np.int64)
        self.add("Pad", widths, mode=self.pick(["constant", "reflect", "edge"]))

    def concat(self):
        self.add("Concat", self.last, axis=self.pick([1, 3]))

    def resize(self):
        self.add("Resize", "", self.constant([1, 1, 2, 2], np.float32), mode=self.pick(["nearest", "linear"]))

    def gather(self):
        self.inputs["at"] = np.dtype("int64"), (5,), min(self.shape[3], self.inputs.get("at", (0, 0, 99))[2])
        self.add("Gather", "at", axis=3)

    def cast(self):
        """Only to types that hold the value, since ONNX leaves any other cast undefined."""
        targets = {"float32": ["float16"], "float16": ["float32"], "float64": ["float32"]}
        self.add(
            "Cast", to=helper.np_dtype_to_tensor_dtype(np.dtype(self.pick(targets.get(self.dtype.name, ["float32"]))))
        )

    def quantize(self):
        scale, zero = (
            self.constant(0.03, np.float32),
            self.constant(self.pick([0, 100]), self.pick([np.uint8, np.int8])),
        )
        self.add("QuantizeLinear", scale, zero)
        self.add("DequantizeLinear", scale, zero)

    def model(self):
        def port(name, dtype, shape, _):
            return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)

        inputs = [port(name, *facts) for name, facts in self.inputs.items()]
        graph = helper.make_graph(self.nodes, "g", inputs, [onnx.ValueInfoProto(name=self.last)], self.weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
        return onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)

    def fresh_inputs(self, scale):
        """Values as real data has them, which the profile has not seen."""
        values = {}
        for name, (dtype, shape, limit) in self.inputs.items():
            if dtype.kind == "f":
                values[name] = (self.rng.standard_normal(shape) * min(scale, 3 if dtype.itemsize == 2 else 99)).astype(
                    dtype
                )
            else:
                low, high = (0, limit) if limit else (max(np.iinfo(dtype).min, -1000), min(np.iinfo(dtype).max, 1000))
                values[name] = self.rng.integers(low, high, shape).astype(dtype)
        return values


STEPS = (
    [Graph.smooth] * 4 + [Graph.binary] * 3 + [Graph.conv, Graph.matmul] * 2 + [Graph.stepped, Graph.clip, Graph.choose]
)
STEPS += [Graph.pool, Graph.normalize, Graph.reduce, Graph.argmax, Graph.accumulate, Graph.transpose, Graph.slice]
STEPS += [Graph.pad, Graph.concat, Graph.resize, Graph.gather, Graph.cast, Graph.quantize]


def random_graph(seed):
    """Keeps each step that ONNX Runtime can run, until there are enough."""
    graph = Graph(np.random.default_rng(seed))
    wanted = graph.rng.integers(1, 6)
    while len(graph.nodes) < wanted:
        before = graph.nodes[:], graph.weights[:], dict(graph.inputs), graph.last
        try:
            graph.pick(STEPS)(graph)
            (output,) = onnxruntime.InferenceSession(graph.model().SerializeToString()).run(None, graph.fresh_inputs(1))
            assert output.size
            graph.dtype, graph.shape = output.dtype, output.shape
        except Exception:
            graph.nodes, graph.weights, graph.inputs, graph.last = before
    return graph


def differs(graph, module, scale):
    """Says whether stock IREE's tools get another answer from the module than ONNX Runtime gives."""
    inputs, folder = graph.fresh_inputs(scale), module.parent
    (theirs,) = onnxruntime.InferenceSession(graph.model().SerializeToString()).run(None, inputs)
    for name, array in inputs.items():
        np.save(folder / name, array)
    flags = [f"--module={module}", "--function=main", *(f"--input=@{name}.npy" for name in inputs), "--output=@y.npy"]
    subprocess.run(
        [Path(sys.executable).parent / "iree-run-module", *flags], cwd=folder, check=True, capture_output=True
    )
    ours = np.load(folder / "y.npy")
    ours, theirs = (ours if theirs.dtype.kind == "f" else ours.view(theirs.dtype)).astype(float), theirs.astype(float)
    ours, theirs = ours[np.isfinite(theirs)], theirs[np.isfinite(theirs)]
    types = {tensor.type.tensor_type.elem_type for tensor in graph.model().graph.value_info}
    is_half = onnx.TensorProto.FLOAT16 in types or np.float16 in (graph.dtype, graph.inputs["x"][0])
    allowed = (0.05 if is_half else 1e-3) * (np.abs(theirs) + np.sqrt(np.sum(theirs**2) / max(1, theirs.size)))
    # A value next to a step may fall on its other side.
    return np.count_nonzero(~(np.abs(ours - theirs) <= allowed)) > max(1, 0.02 * theirs.size)


def judge(seed, folder):
    """Returns the graph's ops, the profile's status and reason, and whether an `ok` was undeserved."""
    graph, path = random_graph(seed), Path(folder, "model.onnx")
    onnx.save(graph.model(), path)
    ops = f"{graph.inputs['x'][0]} {' '.join(node.op_type for node in graph.nodes)}"
    try:
        (row,) = tilegauge.profile(path, peer=True, repeat=1, threads=1, cache_dir=Path(folder, "cache")).results
    except tilegauge.TilegaugeError as error:
        return ops, "refused", str(error), False
    modules = list(Path(folder, "cache/modules").glob("*.vmfb"))
    is_undeserved = row["status"] == "ok" and any(differs(graph, modules[0].absolute(), scale) for scale in (1, 20))
    return ops, row["status"], row["reason"], is_undeserved
