"""One network from each framework: ResNet-18 from PyTorch and from ONNX, and in int8 from TFLite.

Each is tuned through the command line from a cold cache, checked on an input that the tuning never saw, and timed in
turns with its framework.
"""

import subprocess
import tempfile
import venv
from pathlib import Path

from alternation import THREADS, alternate, iree_call

# isort: split
import networks
import numpy as np
import torch
from ai_edge_litert.interpreter import Interpreter
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from tables import Table, Workload
from torch import nn
from tuning_run import delivered

BURST_S = 0.1


class Block(nn.Module):
    def __init__(self, channels, filters):
        super().__init__()
        stride = filters // channels
        self.conv1, self.bn1 = nn.Conv2d(channels, filters, 3, stride, 1, bias=False), nn.BatchNorm2d(filters)
        self.conv2, self.bn2 = nn.Conv2d(filters, filters, 3, 1, 1, bias=False), nn.BatchNorm2d(filters)
        shrinking = nn.Conv2d(channels, filters, 1, stride, bias=False), nn.BatchNorm2d(filters)
        self.downsample = nn.Sequential(*(shrinking if stride > 1 else ()))

    def forward(self, x):
        return torch.relu(self.bn2(self.conv2(torch.relu(self.bn1(self.conv1(x))))) + self.downsample(x))


class ResNet18(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.maxpool, self.pool, self.fc = nn.MaxPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Linear(512, 1000)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(max(64, filters // 2), filters), Block(filters, filters))
            for filters in (64, 128, 256, 512)
        )
        self.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))

    def forward(self, image):
        x = self.maxpool(torch.relu(self.bn1(self.conv1(image))))
        return self.fc(self.pool(self.layer4(self.layer3(self.layer2(self.layer1(x))))).flatten(1))


def photograph(seed):
    return networks.photograph(np.random.default_rng(seed))


def tuned_call(model, case, unseen):
    with tempfile.TemporaryDirectory() as scratch:
        folder, _, _ = delivered(Workload(model, [{"image": case}], []), scratch)
        return iree_call(folder / "tuned.vmfb", [unseen])


def timed_rows(calls, labels):
    times, ratios = alternate(calls, BURST_S)
    return [[label, f"{1e3 * times[name]:.1f}", f"{ratios[name]:.2f}"] for name, label in labels.items()]


def resnet18_pt2():
    networks.FOLDER.mkdir(parents=True, exist_ok=True)
    program = torch.export.export(ResNet18().eval(), (torch.from_numpy(photograph(2)),))
    torch.export.save(program, path := networks.FOLDER / "resnet18.pt2")
    return path


def resnet18_tflite(kind):
    """`kind` is `float` or `int8`. One start of TensorFlow converts both."""
    if not (path := networks.FOLDER / f"resnet18_{kind}.tflite").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        samples = np.stack([photograph([seed, 1]).transpose(0, 2, 3, 1) for seed in range(8)])
        np.savez(arrays := path.with_name("resnet18.npz"), samples=samples, **ResNet18().state_dict())
        # TensorFlow gets an environment of its own, since its pins would displace those of the other frameworks.
        with tempfile.TemporaryDirectory() as tensorflow:
            python = Path(tensorflow, "bin/python")
            venv.create(tensorflow, with_pip=True)
            subprocess.run([python, "-m", "pip", "install", "--quiet", "tensorflow-cpu"], check=True)
            subprocess.run([python, "-P", Path(__file__).with_name("to_tflite.py"), arrays], check=True)
    return path


def from_pytorch():
    network, image = ResNet18().eval(), torch.from_numpy(photograph(2))
    path, onnx_file = resnet18_pt2(), networks.resnet18()
    torch.set_num_threads(THREADS)
    torch.set_grad_enabled(False)
    calls = {}
    for name, model in (("tuned", path), ("onnx", onnx_file)):
        calls[name], output = tuned_call(model, photograph(1), image.numpy())
        np.testing.assert_allclose(output, network(image), rtol=1e-3, atol=1e-3)
    compiled, frozen = torch.compile(network), torch.compile(ResNet18().eval(), options={"freezing": True})
    calls |= {"eager": lambda: network(image), "compiled": lambda: compiled(image), "frozen": lambda: frozen(image)}
    labels = {"tuned": "f32, tuned from `.pt2`", "onnx": "tuned from ONNX", "eager": "PyTorch, eager"}
    return timed_rows(calls, labels | {"compiled": "`torch.compile`", "frozen": "`torch.compile`, with frozen weights"})


def from_tflite():
    path, network = resnet18_tflite("int8"), ResNet18().eval()
    litert = Interpreter(str(path), num_threads=THREADS)
    litert.allocate_tensors()
    (port,), (result,) = litert.get_input_details(), litert.get_output_details()

    def quantized(seed):
        scale, zero_point = port["quantization"]
        steps = np.round(photograph(seed).transpose(0, 2, 3, 1) / scale) + zero_point
        return np.ascontiguousarray(steps.clip(-128, 127), np.int8)

    def error(output):
        scale, zero_point = result["quantization"]
        exact = network(torch.from_numpy(photograph(2))).detach().numpy()
        return np.linalg.norm(scale * (output.astype(float) - zero_point) - exact) / np.linalg.norm(exact)

    call, output = tuned_call(path, quantized(1), quantized(2))
    litert.set_tensor(port["index"], quantized(2))
    litert.invoke()
    ours, theirs = error(output), error(litert.get_tensor(result["index"]))
    labels = {"tuned": f"int8, tuned from `.tflite`; error {ours:.2%}", "litert": f"LiteRT; error {theirs:.2%}"}
    return timed_rows({"tuned": call, "litert": litert.invoke}, labels)


COLUMNS = ["ResNet-18", "ms", "Times as long as the tuned module"]
TABLES = {"frameworks": Table(COLUMNS, {"pytorch": from_pytorch, "tflite": from_tflite})}
