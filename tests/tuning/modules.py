"""Small models as MLIR, and ways to run them."""

import subprocess
from pathlib import Path

import numpy as np
from iree import runtime

from tilegauge.compiler.install import find_toolchain


def tensor(shape, dtype="f32"):
    return f"tensor<{'x'.join(map(str, [*shape, dtype]))}>"


class Module:
    """Weights are small integers, so every order of the sums gives the same answer."""

    def __init__(self):
        self.arguments, self.lines, self.results = [], [], []
        self._rng = np.random.default_rng(0)

    def op(self, text, type):
        self.lines.append(f"%v{len(self.lines)} = {text}")
        return f"%v{len(self.lines) - 1}", type

    def argument(self, shape, dtype="f32"):
        self.arguments.append((shape, dtype))
        return f"%a{len(self.arguments) - 1}", tensor(shape, dtype)

    def weights(self, shape, dtype="f32"):
        values = self._rng.integers(-1, 2, shape).astype(float).tolist()
        return self.op(f"arith.constant dense<{values}> : {tensor(shape, dtype)}", tensor(shape, dtype))

    def empty(self, shape, dtype="f32"):
        return self.op(f"tensor.empty() : {tensor(shape, dtype)}", tensor(shape, dtype))

    def filled(self, shape, value="0.0", dtype="f32"):
        (scalar, _), (empty, type) = self.op(f"arith.constant {value} : {dtype}", dtype), self.empty(shape, dtype)
        return self.op(f"linalg.fill ins({scalar} : {dtype}) outs({empty} : {type}) -> {type}", type)

    def biased(self, shape, channel):
        (bias, bias_type), (empty, type) = self.weights([shape[channel]]), self.empty(shape)
        others = [axis for axis in range(4) if axis != channel]
        return self.op(f"linalg.broadcast ins({bias} : {bias_type}) outs({empty} : {type}) dimensions = {others}", type)

    def padded(self, image, low, high, value="0.0"):
        *shape, dtype = image[1][7:-1].split("x")
        type = tensor([int(size) + a + b for size, a, b in zip(shape, low, high, strict=True)], dtype)
        scalar, _ = self.op(f"arith.constant {value} : {dtype}", dtype)
        body = f"{{\n^bb0(%i: index, %j: index, %k: index, %l: index):\ntensor.yield {scalar} : {dtype}\n}}"
        return self.op(f"tensor.pad {image[0]} low{low} high{high} {body} : {image[1]} to {type}", type)

    def named(self, name, lhs, rhs, out, stride=None, dilation=1):
        steps = f"{{strides = dense<{stride}> : vector<2xi64>, dilations = dense<{dilation}> : vector<2xi64>}}"
        operands = f"ins({lhs[0]}, {rhs[0]} : {lhs[1]}, {rhs[1]}) outs({out[0]} : {out[1]})"
        return self.op(f"linalg.{name} {steps if stride else ''} {operands} -> {out[1]}", out[1])

    def expanded(self, value, groups, shape):
        text = f"tensor.expand_shape {value[0]} {groups} output_shape {shape} : {value[1]} into {tensor(shape)}"
        return self.op(text, tensor(shape))

    def transposed(self, value, order):
        sizes = value[1][7:].split("x")
        empty, type = self.empty([sizes[axis] for axis in order])
        return self.op(
            f"linalg.transpose ins({value[0]} : {value[1]}) outs({empty} : {type}) permutation = {order}", type
        )

    def elementwise(self, body, *values):
        """`body` makes %r from %x0, %x1 and so on."""
        type = values[0][1]
        loops = ", ".join(f"d{axis}" for axis in range(type.count("x")))
        maps = ", ".join([f"affine_map<({loops}) -> ({loops})>"] * (len(values) + 1))
        kinds = ", ".join(['"parallel"'] * type.count("x"))
        ins = f"{', '.join(name for name, _ in values)} : {', '.join([type] * len(values))}"
        elements = ", ".join(f"%x{at}: f32" for at in range(len(values) + 1))
        head = f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}} ins({ins})"
        block = f"{{\n^bb0({elements}):\n{body}\nlinalg.yield %r : f32\n}}"
        empty, _ = self.op(f"tensor.empty() : {type}", type)
        return self.op(f"{head} outs({empty} : {type}) {block} -> {type}", type)

    def write(self, path):
        arguments = ", ".join(f"%a{at}: {tensor(*type)}" for at, type in enumerate(self.arguments))
        names, types = (", ".join(parts) for parts in zip(*self.results, strict=True))
        lines = [f"func.func @main({arguments}) -> ({types}) {{", *self.lines, f"return {names} : {types}", "}\n"]
        Path(path).write_text("\n".join(lines))
        return Path(path).absolute()

    def inputs(self):
        rng = np.random.default_rng(1)
        return [rng.integers(-2, 3, shape).astype(dtype.replace("f", "float")) for shape, dtype in self.arguments]


RELU = "%z = arith.constant 0.0 : f32\n%r = arith.maximumf %x0, %z : f32"
ADD = "%r = arith.addf %x0, %x1 : f32"


def outputs(module, inputs):
    loaded = runtime.load_vm_flatbuffer(Path(module).read_bytes(), driver="local-task")
    results = loaded.main(*inputs)
    return [result.to_host().copy() for result in (results if isinstance(results, tuple | list) else [results])]


def stock_compile(*arguments, cwd=None):
    subprocess.run([find_toolchain().compiler, *map(str, arguments)], cwd=cwd, check=True)


def two_layers():
    m = Module()
    y = m.named("matmul", m.argument([24, 16]), m.weights([16, 32]), m.filled([24, 32]))
    m.results.append(m.named("matmul", m.elementwise(RELU, y), m.weights([32, 48]), m.filled([24, 48])))
    return m
