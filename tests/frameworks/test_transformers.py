"""Models of the transformers library as they are, and the ops of PyTorch that IREE lacks."""

import sys
from collections import OrderedDict
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from needs import require
from test_manual import blocks

import tilegauge
from tilegauge.frontends.examples import as_file
from tilegauge.ir.ops import parse

SMALL = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}


@pytest.fixture
def transformers(torch, monkeypatch):
    monkeypatch.setitem(sys.modules, "kernels", None)  # or it would take our tests of that name for its own package
    require(find_spec("transformers"), "transformers")
    import transformers

    return transformers


def texts(torch, count, tokens):
    """The first text is padded."""
    mask = torch.tensor(np.tri(count, tokens, tokens - 3, np.int64))
    return {"input_ids": torch.randint(0, 50, (count, tokens)), "attention_mask": mask}


def built(model, **options):
    (row,) = tilegauge.build(model, output="out", **options).results
    assert (row["status"], row["checked_against"]) == ("ok", "pytorch"), row["reason"]
    return row, tilegauge.load_model(f"out/{row['folder']}")


def test_a_decoder_with_tied_weights_and_a_cache_object_takes_any_text(torch, transformers):
    config = transformers.LlamaConfig(**SMALL, num_key_value_heads=1, tie_word_embeddings=True)
    llama, batch = transformers.LlamaForCausalLM(config).eval(), texts(torch, 2, 19)
    shapes = dict.fromkeys(batch, dict.fromkeys((0, 1), torch.export.Dim.AUTO))
    row, network = built(llama, example_inputs=batch, dynamic_shapes=shapes)
    assert row["folder"] == "LlamaForCausalLM" and "attention" in row["config"] and not llama._forward_hooks
    other = texts(torch, 3, 33)
    other["attention_mask"][1, :4] = 0  # padded on the left, so its first queries see no key
    outputs = network(**{name: tensor.numpy() for name, tensor in other.items()})
    assert list(outputs) == ["logits"]
    np.testing.assert_allclose(outputs["logits"], llama(**other).logits.detach(), atol=1e-5)


def test_a_decoders_cache_is_fed_back_as_tensors_and_refused_as_an_object(torch, transformers):
    from tilegauge.frontends.scripts import pytorch

    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, num_key_value_heads=1)).eval()
    ids, any_size = torch.arange(10)[None], torch.export.Dim.DYNAMIC
    with pytest.raises(tilegauge.TilegaugeError, match="an input that is a DynamicCache; wrap"):
        built(llama, example_inputs={"input_ids": ids, "past_key_values": transformers.DynamicCache()})

    manual = {"torch": torch, "transformers": transformers, "tilegauge": tilegauge, "model": llama, "ids": ids}
    exec(blocks("docs/decoders.md", "python")[1], manual)
    session, wanted = tilegauge.load_model("out").session(), llama(ids).logits.detach()
    for start, end in ((0, 5), (5, 6), (6, 10)):
        logits = session(input_ids=ids[:, start:end], attention_mask=torch.ones_like(ids[:, :end]))["logits"]
        np.testing.assert_allclose(logits[:, -1], wanted[:, end - 1], atol=1e-5)

    shapes = {1: any_size}, {1: any_size}, [({2: any_size},) * 2]
    with as_file(manual["Step"](llama).eval(), manual["examples"], shapes, {}) as (path, options):
        inputs = pytorch.described(pytorch.load_program(path)).inputs  # a second trace finds two sizes equal
        assert options["dims"].keys() <= {size for port in inputs for size in port.sizes}


def test_an_encoder_takes_any_batch_by_the_names_of_its_axes_and_has_its_weights_in_a_file(
    torch, transformers, monkeypatch
):
    """The one example has one text, at which PyTorch would fix the batch."""
    monkeypatch.setattr("tilegauge.frontends.guarded.LARGE_BYTES", 1000)
    bert = transformers.BertModel(transformers.BertConfig(**SMALL), add_pooling_layer=False).eval()
    batch = transformers.BatchEncoding(texts(torch, 1, 19))
    row, network = built(bert, example_inputs=batch, dynamic_shapes={0: "batch", 1: "tokens"})
    assert row["open_dims"] == {"batch": [1], "tokens": [19]}
    assert [port["shape"] for port in network.inputs] == [["batch", "tokens"]] * 2
    assert "1 attention" in row["config"] and "4 packed" in row["config"]
    source = parse(Path("out/BertModel/source.mlirbc"))
    assert "tensor.reshape" not in source.text() and "tensor<?x1x?x?xi1>" not in source.text()
    assert "#flow.parameter.named" in source.text() and Path("out/BertModel/weights.irpa").stat().st_size > 65536
    other = texts(torch, 3, 33)
    expected = bert(**other).last_hidden_state.detach()
    np.testing.assert_allclose(tilegauge.load_model("out")(**other)["last_hidden_state"], expected, atol=1e-5)
    with pytest.raises(ValueError, match="at most 512"):
        network(**texts(torch, 1, 513))


def test_a_mask_is_narrowed_only_by_what_is_known_to_be_true(torch):
    from tilegauge.frontends.scripts.pytorch_masks import narrow_masks

    class Masked(torch.nn.Module):
        def forward(self, x, keys):
            places, changed = torch.arange(4)[:, None], torch.ones(4, 1, dtype=torch.bool)
            changed[1] = False
            masks = [places >= 0, places - 1 >= 0, places >= 1, changed]
            attend = torch.nn.functional.scaled_dot_product_attention
            return [attend(x, x, x, (mask & keys).expand(2, 4, 4)) for mask in masks]

    inputs = torch.randn(2, 4, 8), torch.tensor([[True, False, True, True]])
    narrow_masks(program := torch.export.export(Masked(), inputs))
    masks = [node.args[3].meta["val"] for node in program.graph.nodes if "attention" in str(node.target)]
    assert [tuple(mask.shape) for mask in masks] == [(1, 4), (4, 4), (4, 4), (4, 4)]
    torch.testing.assert_close(program.module()(*inputs), Masked()(*inputs))


def test_a_program_with_a_constant_input_has_the_names_of_its_model_output(torch, transformers):
    bert, batch = transformers.BertModel(transformers.BertConfig(**SMALL)).eval(), texts(torch, 2, 9)
    _, network = built(torch.export.export(bert, (), batch | {"output_hidden_states": True}))
    outputs = network(**{name: tensor.numpy() for name, tensor in batch.items()})
    assert list(outputs) == ["last_hidden_state", "pooler_output", "hidden_states.0", "hidden_states.1"]
    np.testing.assert_allclose(outputs["pooler_output"], bert(**batch).pooler_output.detach(), atol=1e-5)


def test_ops_that_iree_lacks_are_written_out(torch):
    functional = torch.nn.functional

    class Lacking(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = torch.nn.utils.parametrizations.weight_norm(torch.nn.Conv2d(4, 4, 1))
            self.table = torch.nn.Parameter(torch.randn(1, 4, 6, 6))
            self.register_buffer("ramp", torch.arange(6.0), persistent=False)

        def forward(self, x):
            window = torch.hamming_window(48)
            return {
                "power": torch.stft(x.flatten(1), 64, 16, 48, window, return_complex=True).abs() ** 2,
                "larger": functional.interpolate(torch.cat([self.table, x]), scale_factor=1.5, mode="bicubic"),
                "wrapped": functional.pad(self.conv(x + self.ramp), (1, 2, 3, 0), "circular"),
                "patches": functional.unfold(x, 3).diff(),
                "power_of_all": torch.stft(
                    x.flatten(), 64, 16, window=torch.hann_window(64), return_complex=True
                ).abs(),
                "nothing": None,
            }

    model, x = Lacking().eval(), torch.randn(2, 4, 6, 6)
    _, network = built(model, example_inputs=(x,))
    outputs = network(x=x.numpy())
    assert list(outputs) == ["power", "larger", "wrapped", "patches", "power_of_all"]
    for name, output in outputs.items():
        np.testing.assert_allclose(output, model(x)[name].detach(), rtol=1e-4, atol=1e-4)


def test_each_text_of_any_batch_picks_its_own_token(torch):
    """So do CLIP and the decoders that classify."""

    class Pooled(torch.nn.Module):
        def forward(self, x, last):
            texts = torch.arange(x.shape[0])
            return x[texts, last], x.permute(2, 0, 1)[:, texts, last], x.mT[texts[:, None], :, last[:, None] - 1]

    x, last = torch.randn(3, 7, 4), torch.tensor([6, -2, 0])
    _, network = built(Pooled().eval(), example_inputs=(x[:2, :5], last[1:]), dynamic_shapes={0: "batch", 1: "tokens"})
    for output, expected in zip(network(x=x, last=last).values(), Pooled()(x, last), strict=True):
        np.testing.assert_array_equal(output, expected)
    with pytest.raises(ValueError, match="last"):
        network(x=x, last=torch.tensor([7, 0, 0]))  # it would be the second text's first token


def test_functions_that_pytorch_does_not_write_out_agree_at_their_edges(torch):
    class Functions(torch.nn.Module):
        def forward(self, x, y):
            elementwise = x.erfc(), (x / 9).erfinv(), x.hypot(y), x.signbit(), y.copysign(x), x.reciprocal()
            folded = torch.nn.functional.fold(y[None], (3, 4), 2)
            return *elementwise, *x.median(1), y.kthvalue(2)[0], torch.cdist(y, y.flip(1)), folded

    edges = [[0.0, -0.0, 9, -9, 8.9999, 1e-20], [np.inf, -np.inf, 3e38, 1, 2, -3]]
    model, x, y = Functions().eval(), torch.tensor([*edges, *torch.randn(2, 6).tolist()]), torch.randn(4, 6)
    _, network = built(model, example_inputs=(torch.randn(4, 6), y))
    for output, expected in zip(network(x=x, y=y).values(), model(x, y), strict=True):
        np.testing.assert_allclose(output, expected, rtol=2e-5, atol=1e-37)


def test_one_run_lists_every_op_that_iree_lacks_by_its_layer(torch):
    class Layer(torch.nn.Module):
        def __init__(self, function):
            super().__init__()
            self.function = function

        def forward(self, x):
            return self.function(x) + 1

    def branch(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    functions = {"peak": lambda x: x.cummax(0)[0], "fine": torch.tanh, "gamma": torch.lgamma, "branch": branch}
    layers = OrderedDict({name: Layer(one) for name, one in (functions | {"again": torch.lgamma}).items()})
    (row,) = tilegauge.build(torch.nn.Sequential(layers).eval(), example_inputs=(torch.ones(3),), output="out").results
    assert row["status"] == "compile_failed" and row["reason"].startswith(
        "IREE cannot compile 4 ops: the node peak (aten.cummax) has no lowering; "
        "the node gamma (prims.lgamma) has no lowering (likewise again); the node branch (cond) has no lowering. Export"
    )


def test_every_op_of_another_library_is_listed_by_its_layer(torch):
    @torch.library.custom_op("mine::double", mutates_args=(), schema="(Tensor x) -> Tensor")
    def double(x):
        return 2 * x

    class Layer(torch.nn.Module):
        def forward(self, x):
            return double(x)

    double.register_fake(torch.empty_like)
    model = torch.nn.Sequential(OrderedDict(first=Layer(), fine=torch.nn.ReLU(), last=Layer())).eval()
    with pytest.raises(tilegauge.TilegaugeError, match=r"node first \(mine.double.default\) is none .*likewise last"):
        tilegauge.build(model, example_inputs=(torch.ones(3),), output="out")


def test_what_cannot_be_exported_gets_a_short_error(torch):
    class Branching(torch.nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    with pytest.raises(tilegauge.TilegaugeError, match=r"^PyTorch cannot export Branching: .{9,400}$"):
        tilegauge.profile(Branching().eval(), example_inputs={"x": torch.ones(3)})
    for shapes, fault in (({1: "tokens"}, "tokens is an axis that no input has"), ({0: 3}, "give each axis a name")):
        with pytest.raises(tilegauge.TilegaugeError, match=fault):
            tilegauge.build(Branching().eval(), example_inputs=(torch.ones(3),), dynamic_shapes=shapes, output="out")
    with pytest.raises(tilegauge.TilegaugeError, match="example_inputs is a tuple"):
        tilegauge.build(Branching().eval(), output="out")
