"""The public models that the benchmarks run, as ONNX files. Their weights come from huggingface.co.

Those that are not published as ONNX are written here, in the ops that an exporter uses, or exported by `exported.py`.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

FOLDER = Path("build/models")
TOKENS = 128


class Graph:
    def __init__(self, weights):
        self.weights, self.nodes = dict(weights), []

    def node(self, op, name, inputs, **attributes):
        """An input that is not a name becomes a constant."""
        names = [value if isinstance(value, str) else f"{name}.{at}" for at, value in enumerate(inputs)]
        self.weights |= {key: np.asarray(value) for key, value in zip(names, inputs, strict=True) if key is not value}
        self.nodes.append(helper.make_node(op, names, [f"{name}.out"], name, **attributes))
        return f"{name}.out"

    def save(self, path, input, input_type, input_shape, output_shape):
        used = {name for node in self.nodes for name in node.input}
        graph = helper.make_graph(
            self.nodes,
            path.stem,
            [helper.make_tensor_value_info(input, input_type, input_shape)],
            [helper.make_tensor_value_info(self.nodes[-1].output[0], TensorProto.FLOAT, output_shape)],
            [numpy_helper.from_array(array, name) for name, array in self.weights.items() if name in used],
        )
        FOLDER.mkdir(parents=True, exist_ok=True)
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
        return path


def published(name, file, repository="Xenova/all-MiniLM-L6-v2"):
    path = FOLDER / f"{name}.onnx"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        path.write_bytes(Path(hf_hub_download(repository, file)).read_bytes())
    return path


def minilm():
    return published("minilm", "onnx/model.onnx")


def minilm_int8():
    """As it is published: dynamic quantization, with weights of seven bits."""
    return published("minilm_int8", "onnx/model_quantized.onnx")


def exported(name, suffix=".onnx"):
    path = FOLDER / f"{name}{suffix}"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        script = Path(__file__).with_name("exported.py")  # -P, or transformers would import our kernels.py
        subprocess.run([sys.executable, "-P", script, name, path], check=True)
    return path


def whisper_tiny_encoder():
    return exported("whisper_tiny_encoder")


def dinov2_small():
    return exported("dinov2_small")


def wav2vec2():
    return exported("wav2vec2")


def piper():
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    return published("piper", voice, repository="rhasspy/piper-voices")


def photograph(rng):
    """Smooth and normalised, as a photograph is."""
    coarse, places = rng.standard_normal((1, 3, 15, 15)), np.linspace(0, 14, 224)
    blend = np.maximum(0, 1 - np.abs(places[:, None] - np.arange(15)))
    return (1.5 * blend @ coarse @ blend.T).astype(np.float32)


def quantized(name, source):
    """By ONNX Runtime's quantizer: static QDQ, unsigned activations, signed weights with a scale for each channel."""
    from onnxruntime import quantization

    class Images(quantization.CalibrationDataReader):
        left = ({"image": photograph(np.random.default_rng([seed, 1]))} for seed in range(8))

        def get_next(self):
            return next(self.left, None)

    path, unsigned = FOLDER / f"{name}.onnx", quantization.QuantType.QUInt8
    if not path.exists():
        quantization.quantize_static(source(), path, Images(), activation_type=unsigned, per_channel=True)
    return path


def resnet50_int8():
    return quantized("resnet50_int8", resnet50)


def mobilenet_v2_int8():
    return quantized("mobilenet_v2_int8", mobilenet_v2)


def resnet18():
    """timm's weights. Batch norms stay unfolded."""
    path = FOLDER / "resnet18.onnx"
    if path.exists():
        return path
    graph = Graph(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    node, weights = graph.node, graph.weights

    def normed_conv(x, conv, norm, stride):
        size = weights[f"{conv}.weight"].shape[-1]
        x = node(
            "Conv", conv, [x, f"{conv}.weight"], strides=[stride] * 2, pads=[size // 2] * 4, kernel_shape=[size] * 2
        )
        parts = (f"{norm}.{part}" for part in ("weight", "bias", "running_mean", "running_var"))
        return node("BatchNormalization", norm, [x, *parts])

    x = node("Relu", "act1", [normed_conv("image", "conv1", "bn1", 2)])
    x = node("MaxPool", "maxpool", [x], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{layer}.{index}" for layer in (1, 2, 3, 4) for index in (0, 1)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = node("Relu", f"{block}.act1", [normed_conv(x, f"{block}.conv1", f"{block}.bn1", 2 if shrinks else 1)])
        y = normed_conv(y, f"{block}.conv2", f"{block}.bn2", 1)
        if shrinks:
            x = normed_conv(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = node("Relu", f"{block}.act2", [node("Add", f"{block}.add", [y, x])])
    x = node("Flatten", "flatten", [node("GlobalAveragePool", "global_pool", [x])])
    node("Gemm", "fc", [x, "fc.weight", "fc.bias"], transB=1)
    return graph.save(path, "image", TensorProto.FLOAT, [1, 3, 224, 224], [1, 1000])


def resnet50():
    """Microsoft's weights, with the batch norms folded into them as PyTorch's exporter does."""
    path = FOLDER / "resnet50.onnx"
    if path.exists():
        return path
    weights = load_file(hf_hub_download("microsoft/resnet-50", "model.safetensors"))
    graph = Graph(weights)
    node = graph.node

    def conv(layer, x, stride=1, relu=True):
        filters = weights[f"{layer}.convolution.weight"]
        parts = ("weight", "bias", "running_mean", "running_var")
        gain, shift, mean, variance = (weights[f"{layer}.normalization.{part}"] for part in parts)
        scale, size = gain / np.sqrt(variance + 1e-5), filters.shape[-1]
        window = {"strides": [stride] * 2, "pads": [size // 2] * 4, "kernel_shape": [size] * 2}
        x = node("Conv", layer, [x, filters * scale[:, None, None, None], shift - mean * scale], **window)
        return node("Relu", f"{layer}.activation", [x]) if relu else x

    x = conv("resnet.embedder.embedder", "image", stride=2)
    x = node("MaxPool", "resnet.embedder.pooler", [x], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for index in range(blocks):
            block, stride = f"resnet.encoder.stages.{stage}.layers.{index}", 2 if stage and not index else 1
            y = conv(f"{block}.layer.1", conv(f"{block}.layer.0", x), stride)
            y = conv(f"{block}.layer.2", y, relu=False)
            if index == 0:
                x = conv(f"{block}.shortcut", x, stride, relu=False)
            x = node("Relu", f"{block}.activation", [node("Add", f"{block}.add", [y, x])])
    x = node("Flatten", "flatten", [node("GlobalAveragePool", "resnet.pooler", [x])])
    node("Gemm", "classifier", [x, "classifier.1.weight", "classifier.1.bias"], transB=1)
    return graph.save(path, "image", TensorProto.FLOAT, [1, 3, 224, 224], [1, 1000])


def mobilenet_v2():
    """The layers of the paper's table 2, with batch norms folded. The weights are seeded, and not trained."""
    path = FOLDER / "mobilenet_v2.onnx"
    if path.exists():
        return path
    graph, rng = Graph({}), np.random.default_rng(0)

    def random(*shape):
        return (rng.standard_normal(shape) * np.sqrt(1.5 / np.prod(shape[1:]))).astype(np.float32)

    def conv(name, x, channels, filters, size=1, stride=1, groups=1, clip=True):
        inputs = [x, random(filters, channels // groups, size, size), random(filters) / 10]
        window = {"strides": [stride] * 2, "pads": [size // 2] * 4, "kernel_shape": [size] * 2}
        x = graph.node("Conv", name, inputs, group=groups, **window)
        return graph.node("Clip", f"{name}.relu6", [x, np.float32(0), np.float32(6)]) if clip else x

    x, channels = conv("stem", "image", 3, 32, size=3, stride=2), 32
    stages = (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)
    for stage, (expansion, filters, blocks, stride) in enumerate(stages):
        for index in range(blocks):
            block, wide = f"blocks.{stage}.{index}", channels * expansion
            y = conv(f"{block}.expand", x, channels, wide) if expansion > 1 else x
            y = conv(f"{block}.depthwise", y, wide, wide, size=3, stride=1 if index else stride, groups=wide)
            y = conv(f"{block}.project", y, wide, filters, clip=False)
            x, channels = graph.node("Add", f"{block}.add", [y, x]) if index else y, filters
    x = graph.node("GlobalAveragePool", "global_pool", [conv("head", x, channels, 1280)])
    graph.node(
        "Gemm", "classifier", [graph.node("Flatten", "flatten", [x]), random(1000, 1280), random(1000)], transB=1
    )
    return graph.save(path, "image", TensorProto.FLOAT, [1, 3, 224, 224], [1, 1000])


def distilgpt2():
    """One pass over a prompt, which gives the logits of every position."""
    path = FOLDER / "distilgpt2.onnx"
    if path.exists():
        return path
    weights = load_file(hf_hub_download("distilbert/distilgpt2", "model.safetensors"))
    graph = Graph({name.removeprefix("transformer."): array for name, array in weights.items()})
    node, width, heads, real = graph.node, 768, 12, np.float32

    def norm(name, x):
        return node("LayerNormalization", name, [x, f"{name}.weight", f"{name}.bias"], epsilon=1e-5)

    def dense(name, x):
        x = node("Gemm", name, [node("Reshape", f"{name}.rows", [x, [TOKENS, -1]]), f"{name}.weight", f"{name}.bias"])
        return node("Reshape", f"{name}.batch", [x, [1, TOKENS, -1]])

    def attention(name, x):
        def part(index, order):
            y = node("Slice", f"{name}.part{index}", [joined, [index * width], [(index + 1) * width], [2]])
            y = node("Reshape", f"{name}.heads{index}", [y, [1, TOKENS, heads, -1]])
            return node("Transpose", f"{name}.order{index}", [y], perm=order)

        joined = dense(f"{name}.c_attn", x)
        x = node("MatMul", f"{name}.scores", [part(0, [0, 2, 1, 3]), part(1, [0, 2, 3, 1])])
        x = node("Div", f"{name}.scale", [x, real(np.sqrt(width // heads))])
        x = node("Where", f"{name}.mask", [np.tri(TOKENS, dtype=bool)[None, None], x, np.finfo(real).min])
        x = node("MatMul", f"{name}.mix", [node("Softmax", f"{name}.softmax", [x], axis=-1), part(2, [0, 2, 1, 3])])
        return dense(f"{name}.c_proj", node("Transpose", f"{name}.merge", [x], perm=[0, 2, 1, 3]))

    def gelu(name, x):
        y = node("Mul", f"{name}.cubic", [node("Pow", f"{name}.cube", [x, real(3)]), real(0.044715)])
        y = node("Mul", f"{name}.angle", [node("Add", f"{name}.sum", [x, y]), real(np.sqrt(2 / np.pi))])
        y = node("Add", f"{name}.gate", [node("Tanh", f"{name}.tanh", [y]), real(1)])
        return node("Mul", name, [node("Mul", f"{name}.half", [x, real(0.5)]), y])

    positions = node("Gather", "wpe", ["wpe.weight", np.arange(TOKENS)[None]])
    x = node("Add", "embed", [node("Gather", "wte", ["wte.weight", "input_ids"]), positions])
    for block in (f"h.{index}" for index in range(6)):
        x = node("Add", f"{block}.add1", [attention(f"{block}.attn", norm(f"{block}.ln_1", x)), x])
        y = gelu(f"{block}.mlp.act", dense(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x)))
        x = node("Add", f"{block}.add2", [x, dense(f"{block}.mlp.c_proj", y)])
    node("MatMul", "lm_head", [norm("ln_f", x), node("Transpose", "tied", ["wte.weight"], perm=[1, 0])])
    return graph.save(path, "input_ids", TensorProto.INT64, [1, TOKENS], [1, TOKENS, 50257])


def smollm2():
    return exported("smollm2")


def distilgpt2_cached():
    return exported("distilgpt2_cached")


def smollm2_int4():
    """Blocks of 32 without zero points, and activations that may be rounded to int8."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    path = FOLDER / "smollm2_int4.onnx"
    if not path.exists():
        quantizer = MatMulNBitsQuantizer(str(smollm2()), block_size=32, is_symmetric=True, accuracy_level=4)
        quantizer.process()
        quantizer.model.save_model_to_file(str(path), use_external_data_format=False)
    return path
