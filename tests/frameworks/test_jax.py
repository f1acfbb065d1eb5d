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
