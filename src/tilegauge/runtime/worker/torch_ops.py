"""Generated ops in PyTorch, which calls cuBLAS and cuDNN. Each function takes an op's inputs, and prepares one call."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilegauge.runtime.worker.runtime import Call, Value

_GRAPH_MS, _MOST_LAUNCHES = 2.0, 100


def _with_epilogue(torch: Any, call: Call, steps: Sequence[str], bias: Any) -> Call:
    functions: dict[str, Callable[[Any], Any]] = {"relu": torch.relu_, "gelu": torch.nn.functional.gelu}
    functions["bias"] = lambda total: total.add_(bias)

    def run() -> Any:
        total = call()
        for step in steps:
            total = functions[step](total)
        return total

    return run


def matmul(torch: Any, inputs: list[Any], transposed: list[bool], result: str, steps: list[str]) -> Call:
    lhs, rhs = (x.mT if flip else x for x, flip in zip(inputs, transposed, strict=False))
    bias, product = inputs[-1], partial(torch.matmul, lhs, rhs)
    if not lhs.is_floating_point():
        product = partial(torch._int_mm, lhs, rhs)
    elif getattr(torch, result) != lhs.dtype:
        product = partial(torch.mm if lhs.ndim == 2 else torch.bmm, lhs, rhs, out_dtype=getattr(torch, result))
    elif steps[:1] == ["bias"] and lhs.ndim == 2:
        product, steps = partial(torch.addmm, bias, lhs, rhs), steps[1:]
    return _with_epilogue(torch, product, steps, bias)


def convolution(torch: Any, inputs: list[Any], channels_last: bool, steps: list[str], **window: Any) -> Call:
    image, filters, bias = inputs[0], inputs[1], inputs[-1]
    if channels_last:  # only the order of the axes changes; the channels stay last in memory
        image, filters = image.movedim(-1, 1), filters.movedim(-1, 0).contiguous().movedim(-1, 1)
    function = getattr(torch.nn.functional, f"conv{image.ndim - 2}d")
    product = partial(function, image, filters, **window)
    call = _with_epilogue(torch, product, steps, bias.reshape(-1, *[1] * (image.ndim - 2)) if inputs[2:] else None)
    return (lambda: call().movedim(1, -1)) if channels_last else call


def attention(torch: Any, inputs: list[Any], causal: bool) -> Call:
    is_grouped = inputs[0].shape[1] != inputs[1].shape[1]
    return partial(torch.nn.functional.scaled_dot_product_attention, *inputs, is_causal=causal, enable_gqa=is_grouped)


def softmax(torch: Any, inputs: list[Any]) -> Call:
    return partial(torch.softmax, inputs[0], -1)


def norm(torch: Any, inputs: list[Any], epsilon: float) -> Call:
    function = torch.nn.functional.layer_norm if inputs[2:] else torch.nn.functional.rms_norm
    return partial(function, inputs[0], inputs[0].shape[-1:], *inputs[1:], eps=epsilon)


_OPS: dict[str, Callable[..., Call]] = {op.__name__: op for op in (matmul, convolution, attention, softmax, norm)}


def prepared(name: str, options: dict[str, Any], values: list[Value], device: str = "cuda") -> Call:
    import torch

    # TF32 keeps 10 bits of each operand, which is not the work that we are asked for.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    raw = (torch.frombuffer(bytearray(value["data"]), dtype=getattr(torch, value["dtype"])) for value in values)
    inputs = [flat.reshape(value["shape"]).to(device) for flat, value in zip(raw, values, strict=True)]
    return _OPS[name](torch, inputs, **options)


def downloaded(tensor: Any) -> Value:
    import torch

    data = tensor.contiguous().cpu().view(torch.uint8).numpy().tobytes()
    return {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape), "data": data}


class Replayed:
    """A call, recorded many times over in a CUDA graph, so that the device's own clock times it without Python."""

    def __init__(self, call: Call) -> None:
        import torch

        self.call, self._cuda, self._graph = call, torch.cuda, torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.synchronize()
            call()  # the libraries choose their kernels
        torch.cuda.synchronize()
        self._launches = max(1, min(_MOST_LAUNCHES, round(_GRAPH_MS / max(self._device_ms(call), 1e-3))))
        with torch.cuda.graph(self._graph):
            for _ in range(self._launches):
                call()
        self._graph.replay()

    def _device_ms(self, work: Call) -> float:
        start, end = (self._cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        work()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end))

    def measure(self, duration_ns: int) -> dict[str, Any]:
        samples: list[int] = []
        end = time.perf_counter_ns() + duration_ns
        while not samples or time.perf_counter_ns() < end:
            samples.append(max(1, round(1e6 * self._device_ms(self._graph.replay) / self._launches)))
        return {"samples_ns": samples, "cpu_ns": 0}
