"""Times IREE modules and their peers in alternation. It shares no code with tilegauge. Import it before NumPy."""

import os
import random
import runpy
import statistics
import sys
import time
from pathlib import Path

THREADS = int(os.environ.get("BENCHMARK_THREADS", 2))
os.environ["OPENBLAS_NUM_THREADS"] = str(THREADS)
for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(variable, None)

import iree.runtime as rt  # noqa: E402
import onnxruntime  # noqa: E402

rt.flags.parse_flags(f"--task_topology_group_count={THREADS}")

BIN = Path(sys.executable).parent
HOST = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
]
ROUNDS = 21


class Module:
    """A compiled module's `main`, which takes and gives buffers on the device."""

    def __init__(self, path):
        self._config = config = rt.Config("local-task")
        module = rt.VmModule.copy_buffer(config.vm_instance, path.read_bytes())
        self._context = rt.VmContext(config.vm_instance, modules=[*config.default_vm_modules, module])
        self._function = module.lookup_function("main")

    def upload(self, array):
        return rt.asdevicearray(self._config.device, array)._buffer_view

    def download(self, results):
        """Returns the first of a call's results."""
        return rt.DeviceArray(self._config.device, results.get_as_object(0, rt.HalBufferView)).to_host().copy()

    def bound(self, buffers):
        arguments = rt.VmVariantList(3)
        for buffer in buffers:
            arguments.push_ref(buffer)

        def call():
            results = rt.VmVariantList(1)
            self._context.invoke(self._function, arguments, results)
            return results

        return call


def iree_call(path, inputs):
    """A call with the operands already on the device, and its first output."""
    module = Module(path)
    call = module.bound(map(module.upload, inputs))
    return call, module.download(call())


def delivered_model(folder):
    return runpy.run_path(str(Path(folder, "model.py")))["load"](THREADS)


def delivered_call(folder, inputs):
    """A call as a user makes it, through the folder's model.py, and its first output. Inputs are in their order."""
    network = delivered_model(folder)
    feed = {port["name"]: array for port, array in zip(network.inputs, inputs, strict=True)}
    return lambda: network(**feed), next(iter(network(**feed).values())).copy()


def onnx_session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    return onnxruntime.InferenceSession(model, options)


def openvino_call(model, feed, precision="f32"):
    """The precision is stated, since it would otherwise multiply in bf16 on a CPU that can."""
    import openvino

    options = {"INFERENCE_PRECISION_HINT": precision, "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": THREADS}
    core = openvino.Core()
    graph = core.read_model(model)
    graph.reshape({name: list(array.shape) for name, array in feed.items()})
    request = core.compile_model(graph, "CPU", options).create_infer_request()
    return lambda: request.infer(feed, share_inputs=True, share_outputs=True)


def burst(call, duration_s):
    """The median of one burst, after a warm-up call. Waits until no library's threads spin any more."""
    call()
    samples, end = [], time.perf_counter() + duration_s
    while not samples or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    while True:
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.001:
            return statistics.median(samples)


def alternate(calls, burst_s, rounds=ROUNDS):
    """Each call's median time, and the median over the rounds of its time divided by that of `tuned`."""
    bursts = {name: [] for name in calls}
    for number in range(rounds):
        for name in random.Random(number).sample(list(calls), len(calls)):
            bursts[name].append(burst(calls[name], burst_s))
    ratios = {
        name: statistics.median(theirs / ours for theirs, ours in zip(times, bursts["tuned"], strict=True))
        for name, times in bursts.items()
    }
    return {name: statistics.median(times) for name, times in bursts.items()}, ratios
