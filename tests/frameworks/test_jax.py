"""A JAX function, its export, and its StableHLO."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from graphs import normal

import tilegauge

WEIGHTS = normal(32, 16)


def test_a_function_is_tuned_with_the_names_of_its_leaves(jax, ours_wins):
    def network(batch, unused):
        with jax.named_scope("dense"):
            return {"scores": jax.numpy.tanh(batch["x"] @ WEIGHTS)}

    example = {"x": normal(8, 32)}, normal(2)
    (row,) = tilegauge.tune(network, example_inputs=example, peer=True, output="out").results
    assert (row["status"], row["peer"]) == ("ok", "jax") and row["kernels"][0]["nodes"] == ["dense"]
    outputs = runpy.run_path("out/network/model.py")["load"]()(**{"batch.x": -example[0]["x"], "unused": example[1]})
    np.testing.assert_allclose(outputs["scores"], np.tanh(-example[0]["x"] @ WEIGHTS), atol=1e-5)


def test_a_symbolic_size_is_fixed_or_stays_open_through_a_reshape(jax, cli, quick):
    function = jax.jit(lambda x: jax.numpy.tanh(x @ WEIGHTS).reshape(x.shape[0], 4, 4).sum(-1))
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 32"), np.float32)
    Path("net.jax").write_bytes(jax.export.export(function)(shape).serialize())
    (fixed,), (opened,) = (cli(f"profile net.jax --dim batch={n} --peer --format json").rows for n in ("3", "3,5"))
    assert (fixed["status"], opened["status"], opened["open_dims"]) == ("ok", "ok", {"batch": [3, 5]})
    assert "dot_general" in [node["op"] for node in fixed["nodes"]]


def test_stablehlo_is_taken_as_text_and_as_portable_bytecode(jax, ours_wins, quick):
    exported = jax.export.export(jax.jit(lambda x: jax.numpy.tanh(x @ WEIGHTS)))(x := normal(8, 32))
    Path("text.mlir").write_text(exported.mlir_module())
    Path("portable.mlirbc").write_bytes(exported.mlir_module_serialized)
    known = {"inputs": [x], "expected_outputs": [np.tanh(x @ WEIGHTS)]}
    assert tilegauge.profile("text.mlir", **known).results[0]["status"] == "ok"
    (row,) = tilegauge.tune("portable.mlirbc", output="out", **known).results
    assert row["status"] == "ok" and row["rewrites"]
    assert tilegauge.profile("out", **known).results[0]["status"] == "ok"


def test_the_constraints_of_an_export_are_guards(jax):
    shape = jax.export.symbolic_shape("2*half, 4", constraints=["half <= 4"])
    Path("net.jax").write_bytes(
        jax.export.export(jax.jit(lambda x: x + 1))(jax.ShapeDtypeStruct(shape, "f")).serialize()
    )
    (row,) = tilegauge.build("net.jax", cases=[{"x": normal(2, 4)}, {"x": normal(6, 4)}], output="out").results
    network = runpy.run_path("out/net/model.py")["load"]()
    for rows in (0, 3, 10):
        with pytest.raises(ValueError, match=rf"it was exported for .*half.*; the shapes are x \[{rows}, 4\]"):
            network(x=normal(rows, 4))
    assert row["status"] == "ok" and (network(x=normal(8, 4))["output0"] == normal(8, 4) + 1).all()


def built_for_any_length(jax, function, shape, dtype="f"):
    declared = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, constraints=["t >= 2", "t <= 32"]), dtype)
    Path("net.jax").write_bytes(jax.export.export(jax.jit(function))(declared).serialize())
    return tilegauge.build("net.jax", dims={"b": [2], "t": [19]}, output="out").results[0]


def test_attention_takes_any_length_and_has_its_weights_in_a_file(jax, monkeypatch):
    monkeypatch.setattr("tilegauge.frontends.guarded.LARGE_BYTES", 1000)
    table, places = jax.numpy.asarray(normal(300, 32)), jax.numpy.asarray(normal(32, 32))

    def attend(ids):
        count, tokens = ids.shape
        heads = ((table[ids] + places[:tokens]) @ WEIGHTS / 8).reshape(count, tokens, 2, 8)
        return jax.nn.dot_product_attention(heads, heads, heads, is_causal=True).reshape(count, tokens, 16)

    row = built_for_any_length(jax, attend, "b, t", np.int32)
    assert (row["status"], row["checked_against"]) == ("ok", "jax"), row["reason"]
    assert "packed" in row["config"] and not row["dropped_rules"] and Path("out/net/weights.irpa").is_file()
    ids = np.arange(-5, 325, 10, np.int32).reshape(3, 11)  # JAX wraps the first index, and clamps the last ones
    np.testing.assert_allclose(tilegauge.load_model("out")(ids=ids)["output0"], attend(ids), atol=1e-4)


def test_pads_slices_and_a_scan_from_a_slice_take_any_length(jax):
    """IREE has been seen to drop the offset of a tensor that a loop carries."""

    def step(state, row):
        state = jax.numpy.tanh(state + row)
        return state, state

    def shuffle(x):
        length = x.shape[1]
        return [
            jax.lax.pad(x, 1.0, ((0, 0, 0), (-1, length, 1))),
            x[:, ::2] * jax.numpy.arange((length + 1) // 2),
            jax.lax.dynamic_slice_in_dim(x, (x[0, 0] > 0) * 99, length - 1, 1),
            *jax.lax.scan(step, x.T[1], x.T),
        ]

    row = built_for_any_length(jax, shuffle, "b, t")
    assert (row["status"], row["checked_against"]) == ("ok", "jax"), row["reason"]
    outputs = tilegauge.load_model("out")(x=normal(16, 5))
    for output, expected in zip(outputs.values(), shuffle(normal(16, 5)), strict=True):
        np.testing.assert_allclose(output, expected, atol=1e-5)


def test_every_op_that_iree_lacks_is_listed_by_its_scope(jax):
    def network(x):
        with jax.named_scope("solver"):
            x = jax.numpy.linalg.qr(x)[1]
        with jax.named_scope("spectrum"):
            return jax.numpy.linalg.eigvalsh(x + 1)

    (row,) = tilegauge.build(network, example_inputs=(normal(4, 4),), output="out").results
    assert row["status"] == "compile_failed"
    assert "the node solver (lapack_sgeqrf" in row["reason"] and "the node spectrum (lapack_ssyevd" in row["reason"]
