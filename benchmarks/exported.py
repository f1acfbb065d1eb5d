"""Networks as PyTorch exports them for their users. Run as a script, it writes one: exported.py NAME FILE."""

import sys

import torch
import transformers

# The class, the weights, the input's name and shape, and what is taken of the model.
NETWORKS = {
    "whisper_tiny_encoder": ("WhisperModel", "openai/whisper-tiny", "features", (1, 80, 3000), "encoder"),
    "dinov2_small": ("AutoModel", "facebook/dinov2-small", "image", (1, 3, 224, 224), ""),
    "wav2vec2": ("Wav2Vec2ForCTC", "facebook/wav2vec2-base-960h", "sound", (1, 32000), ""),
}


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)[0]


def export(name, path):
    kind, weights, input_name, shape, part = NETWORKS[name]
    model = FirstOutput(getattr(transformers, kind).from_pretrained(weights).get_submodule(part)).eval()
    torch.onnx.export(model, (torch.randn(shape),), path, input_names=[input_name], opset_version=17, dynamo=False)


if __name__ == "__main__":
    export(*sys.argv[1:])
