"""Runs a rewrite's Triton kernels in Triton's interpreter, with NumPy for the views and transpositions around them."""

import os
import runpy
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np

from tilegauge.ir.sizes import sampled, size_of
from tilegauge.ir.writing.emit import Function
from tilegauge.ir.writing.external import HALF_SIZE, KERNEL_FUNCTION

MARGIN = 64  # elements on each side of a result, which no kernel may touch


@cache
def interpreter():
    """Triton's interpreter holds bf16 as integers, cuts where a card rounds, and multiplies f16 in f16."""
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter as module
    from triton.runtime.jit import JITFunction

    builder, tl = module.InterpreterBuilder, module.tl

    def numbers(handle):
        return handle.data.view(ml_dtypes.bfloat16) if handle.dtype.scalar == tl.bfloat16 else handle.data

    def dot(self, left, right, sums, *_):
        kind = sums.data.dtype
        return module.TensorHandle(
            numbers(left).astype(kind) @ numbers(right).astype(kind) + sums.data, sums.dtype.scalar
        )

    def cast(self, source, type, plain=builder.cast_impl):
        if type.scalar == tl.bfloat16:
            return module.TensorHandle(numbers(source).astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
        return plain(self, source, type)

    builder.create_dot, builder.cast_impl = dot, cast
    # If PyTorch has loaded Triton already, its library functions were made for the compiler.
    JITFunction.__call__ = lambda self, *args, **options: module.InterpretedFunction(self.fn)(*args, **options)
    return module


def _tensor(array):
    import torch

    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array.view(np.int8) if array.dtype.itemsize == 1 else array)


class Interpreted(Function):
    """Takes the open sizes of the case of that number."""

    def __init__(self, types, arrays, case=0, edit=lambda source: source):
        super().__init__(types)
        self._case, self._edit = case, edit
        self.arrays = {value.name: np.array(array) for value, array in zip(self.arguments, arrays, strict=True)}

    def _shape(self, type):
        return [sampled(size, self._case) for size in type.shape]

    def _holding(self, value, array):
        self.arrays[value.name] = np.ascontiguousarray(array).reshape(self._shape(value.type))
        return value

    def reshape(self, value, shape):
        return self._holding(super().reshape(value, shape), self.arrays[value.name])

    def regroup(self, value, shape):
        return self._holding(super().regroup(value, shape), self.arrays[value.name])

    def transpose(self, value, order):
        return self._holding(super().transpose(value, order), self.arrays[value.name].transpose(order))

    def launch(self, stem, kernel, programs, operands, result, flops):
        interpreter()
        path = Path(f"{kernel.identity}_{len(list(Path().glob('*.py')))}.py")
        path.write_text(self._edit(kernel.source))
        memory = np.full(np.prod(self._shape(result), dtype=int) + 2 * MARGIN, 77, result.dtype.numpy)
        arrays = [*(self.arrays[value.name] for value in operands), memory[MARGIN:-MARGIN]]
        sizes = [half for one in kernel.symbols for half in divmod(sampled(size_of(one), self._case), HALF_SIZE)]
        with np.errstate(all="ignore"):
            runpy.run_path(str(path))[KERNEL_FUNCTION][(sampled(programs, self._case),)](*map(_tensor, arrays), *sizes)
        assert (memory[:MARGIN] == memory[-MARGIN:]).all() and memory[0] == np.array(77).astype(memory.dtype)
        return self._holding(super().launch(stem, kernel, programs, operands, result, flops), arrays[-1])


def interpreted(space, config, arrays, **options):
    """Returns the result of a `TritonSpace`'s match on these arguments."""
    fn = Interpreted(space.match.arguments, arrays, **options)
    fn.arrays = {value.name: fn.arrays[value.name].reshape(fn._shape(value.type)) for value in fn.arguments}
    result = fn.reshape(space.emit(fn, fn.arguments, config), space.match.result_type.shape)
    return fn.arrays[result.name]
