"""The public models that the benchmarks run, as ONNX files. Their weights come from huggingface.co."""

from pathlib import Path

import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

FOLDER = Path("build/models")


def minilm():
    path = FOLDER / "minilm.onnx"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        path.write_bytes(Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")).read_bytes())
    return path


def resnet18():
    """timm's weights, in a graph that is written here so that PyTorch is not needed. Batch norms stay unfolded."""
    path = FOLDER / "resnet18.onnx"
    if path.exists():
        return path
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    nodes = []

    def node(op, name, inputs, **attributes):
        nodes.append(helper.make_node(op, inputs, [f"{name}.out"], name, **attributes))
        return f"{name}.out"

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
    x = node("Gemm", "fc", [x, "fc.weight", "fc.bias"], transB=1)

    graph = helper.make_graph(
        nodes,
        "resnet18",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, 224, 224])],
        [helper.make_tensor_value_info(x, TensorProto.FLOAT, [1, 1000])],
        [numpy_helper.from_array(array, name) for name, array in weights.items() if array.ndim],
    )
    FOLDER.mkdir(parents=True, exist_ok=True)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path
