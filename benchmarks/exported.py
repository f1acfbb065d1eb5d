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
DECODERS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "distilgpt2_cached": "distilbert/distilgpt2"}


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)[0]


class Step(FirstOutput):
    """The new tokens and the cache go in, and the last token's logits and the longer cache come out."""

    def forward(self, ids, mask, positions, *past):
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        bias = torch.where(mask[:, None, None, :] > 0, 0.0, -1e30)
        bias = bias + torch.where(torch.arange(mask.shape[1]) > positions[:, None, :, None], -1e30, 0.0)
        out = self.model(ids, attention_mask=bias, position_ids=positions, past_key_values=cache, logits_to_keep=1)
        return out.logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


def export_decoder(name, path):
    kind = transformers.AutoModelForCausalLM
    model = kind.from_pretrained(DECODERS[name], dtype=torch.float32, attn_implementation="eager").eval()
    ids = torch.arange(100, 109)[None]
    with torch.no_grad():
        layers = model(ids[:, :-2], use_cache=True).past_key_values.layers
    cache = {f"{n}.{part}": getattr(layer, f"{part}s") for n, layer in enumerate(layers) for part in ("key", "value")}
    inputs = {"input_ids": ids[:, -2:], "attention_mask": torch.ones_like(ids), "position_ids": torch.tensor([[7, 8]])}
    inputs |= {f"past_key_values.{part}": value for part, value in cache.items()}
    axes = {"input_ids": {1: "sequence_length"}, "position_ids": {1: "sequence_length"}}
    axes |= {"attention_mask": {1: "total_length"}} | {f"present.{part}": {2: "total_length"} for part in cache}
    axes |= {f"past_key_values.{part}": {2: "past_length"} for part in cache}
    ports = {"input_names": list(inputs), "output_names": ["logits", *(f"present.{part}" for part in cache)]}
    torch.onnx.export(
        Step(model), tuple(inputs.values()), path, **ports, dynamic_axes=axes, opset_version=17, dynamo=False
    )


def export_gguf(name, path):
    """Writes a model of the Llama family for llama.cpp's benchmark, which needs no vocabulary."""
    import gguf

    model = transformers.AutoModelForCausalLM.from_pretrained(DECODERS[name], dtype=torch.float32)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, tensor in model.state_dict().items():
        writer.add_tensor(names.get_name(key, try_suffixes=(".weight",)), tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def export(name, path):
    if name in DECODERS:
        (export_gguf if path.endswith(".gguf") else export_decoder)(name, path)
        return
    kind, weights, input_name, shape, part = NETWORKS[name]
    model = FirstOutput(getattr(transformers, kind).from_pretrained(weights).get_submodule(part)).eval()
    torch.onnx.export(model, (torch.randn(shape),), path, input_names=[input_name], opset_version=17, dynamo=False)


if __name__ == "__main__":
    export(*sys.argv[1:])
