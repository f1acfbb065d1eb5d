"""Models for a task, as PyTorch exports them. Run as a script, it writes one: exported_tasks.py NAME FILE."""

import re
import sys

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

# The class, the weights and the output.
TEXT_MODELS = {
    "mpnet": ("AutoModel", "sentence-transformers/all-mpnet-base-v2", "last_hidden_state"),
    "ms_marco": ("AutoModelForSequenceClassification", "cross-encoder/ms-marco-MiniLM-L6-v2", "logits"),
    "bert_ner": ("AutoModelForTokenClassification", "dslim/bert-base-NER", "logits"),
}
DETR = "facebook/detr-resnet-50"
# From timm's names for a ResNet's weights to those of transformers, so that the export needs no timm.
RESNET_NAMES = {
    r"^conv1": "embedder.embedder.convolution",
    r"^bn1": "embedder.embedder.normalization",
    r"^layer(\d)": lambda found: f"encoder.stages.{int(found[1]) - 1}.layers",
    r"conv(\d)": lambda found: f"layer.{int(found[1]) - 1}.convolution",
    r"bn(\d)": lambda found: f"layer.{int(found[1]) - 1}.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
}


class ByName(torch.nn.Module):
    def __init__(self, model, inputs, outputs):
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *values):
        results = self.model(**dict(zip(self.inputs, values, strict=True)))
        return tuple(results[name] for name in self.outputs)


def export(model, inputs, outputs, axes, path):
    ports = {"input_names": list(inputs), "output_names": outputs, "dynamic_axes": dict.fromkeys(inputs, axes)}
    wrapped = ByName(model, list(inputs), outputs).eval()
    torch.onnx.export(wrapped, tuple(inputs.values()), path, **ports, opset_version=17, dynamo=False)


def export_text_model(name, path):
    kind, weights, output = TEXT_MODELS[name]
    model = getattr(transformers, kind).from_pretrained(weights)
    ids = torch.arange(1000, 1018).reshape(2, 9)
    inputs = {"input_ids": ids, "attention_mask": (ids < 1016).long()}
    if model.config.model_type == "bert":
        inputs["token_type_ids"] = torch.zeros_like(ids)
    export(model, inputs, [output], {0: "batch", 1: "tokens"}, path)


def export_detr(path):
    config = transformers.DetrConfig.from_pretrained(DETR)
    config.backbone_config = transformers.ResNetConfig(out_features=["stage4"])
    model = transformers.DetrForObjectDetection.from_pretrained(DETR, config=config)
    backbone = {}
    for key, tensor in load_file(hf_hub_download(DETR, "model.safetensors")).items():
        name = key.partition("conv_encoder.model.")[2]
        for pattern, replacement in RESNET_NAMES.items():
            name = re.sub(pattern, replacement, name)
        if name and not name.endswith("num_batches_tracked"):
            backbone[name] = tensor
    model.model.backbone.model.load_state_dict(backbone)
    inputs, axes = {"pixel_values": torch.randn(2, 3, 96, 128)}, {0: "batch", 2: "height", 3: "width"}
    export(model, inputs, ["logits", "pred_boxes"], axes, path)


if __name__ == "__main__":
    name, path = sys.argv[1:]
    if name == "detr":
        export_detr(path)
    else:
        export_text_model(name, path)
