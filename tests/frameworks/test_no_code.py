"""No model file runs code. Each planted payload would only create the file `ran` in the test's own folder."""

import io
import json
import pickle
import sys
from contextlib import suppress
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
from graphs import normal

import tilegauge
from tilegauge.runtime.worker import frameworks
from tilegauge.runtime.worker.pt2 import NeedsCode, load_program

RAN = Path("ran")
CODE = "open(chr(114)+chr(97)+chr(110),chr(119)).close()"
GRAPH, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"
CONSTANTS, EXAMPLES = "data/constants/model_constants_config.json", "data/sample_inputs/model.pt"


class Payload:
    def __reduce__(self):
        return Path.touch, (RAN,)


def pickled(torch, content):
    torch.save(content, stream := io.BytesIO())
    return stream.getvalue()


@pytest.fixture(scope="module")
def archives():
    return {}


@pytest.fixture
def parts(torch, archives):
    """The members of an ordinary file, with an open size, a weight and a constant. Those in JSON are parsed."""

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.offset = torch.nn.Linear(4, 4), torch.ones(4)

        def forward(self, x):
            return {"y": self.linear(x) + self.offset}

    if not archives:
        program = torch.export.export(Net(), (torch.full((3, 4), 7.0),), dynamic_shapes=[{0: torch.export.Dim("n")}])
        torch.export.save(program, stream := io.BytesIO())
        with ZipFile(stream) as archive:
            archives.update({name.partition("/")[2]: archive.read(name) for name in archive.namelist()})
    return {name: json.loads(data) if name.endswith(".json") else data for name, data in archives.items()}


def write(parts):
    with ZipFile("net.pt2", "w") as archive:
        for name, data in parts.items():
            archive.writestr(f"net/{name}", data if isinstance(data, bytes) else json.dumps(data))


def runs_in_pytorch(torch):
    with suppress(Exception):
        torch.export.load("net.pt2").module()(torch.ones(3, 4))
    has_run = RAN.exists()
    RAN.unlink(missing_ok=True)
    return has_run


def replace_text(parts, old, new):
    text = json.dumps(parts[GRAPH])
    assert json.dumps(old) in text
    parts[GRAPH] = json.loads(text.replace(json.dumps(old), json.dumps(new)))


def pickled_weight(torch, parts):
    payload = parts[WEIGHTS]["config"]["linear.bias"]
    payload["use_pickle"], parts[f"data/weights/{payload['path_name']}"] = True, pickled(torch, Payload())


def pickled_constant(torch, parts):
    payload = parts[CONSTANTS]["config"]["offset"]
    payload["use_pickle"], parts[f"data/constants/{payload['path_name']}"] = True, pickled(torch, Payload())


def opaque_object(torch, parts):
    parts[CONSTANTS]["config"]["offset"]["path_name"] = "opaque_obj_0"
    parts["data/constants/opaque_obj_0"] = pickle.dumps(Payload()).ljust(256)


def older_weights(torch, parts):
    parts["data/weights/model.pt"] = pickled(torch, {"linear.bias": Payload()})


def older_constants(torch, parts):
    parts["data/constants/model.pt"] = pickled(torch, {"offset": Payload()})


def size(torch, parts):
    parts[GRAPH]["graph_module"]["graph"]["tensor_values"]["x"]["sizes"][0]["as_expr"]["expr_str"] = CODE


def text_in_a_size(torch, parts):
    parts[GRAPH]["graph_module"]["graph"]["tensor_values"]["x"]["sizes"][0]["as_expr"]["expr_str"] = f"Max('{CODE}', 1)"


def guard(torch, parts):
    parts[GRAPH]["guards_code"] = [f"{CODE} is None"]


def input_name(torch, parts):
    replace_text(parts, "x", f"x={CODE}")


def parameter_name(torch, parts):
    name = f'linear.bias" if {CODE.removesuffix(".close()")} else "weight'
    replace_text(parts, "linear.bias", name)
    parts[WEIGHTS]["config"][name] = parts[WEIGHTS]["config"].pop("linear.bias")


def imported_module(torch, parts):
    Path("planted.py").write_text(CODE)
    signature = parts[GRAPH]["graph_module"]["module_call_graph"][0]["signature"]
    version, tree = json.loads(signature["out_spec"])
    tree["context"] = json.dumps([{"__enum__": True, "fqn": "planted:Kind", "name": "y"}])
    signature["out_spec"] = json.dumps([version, tree])


def op_on_a_file(torch, parts):
    graph = parts[GRAPH]["graph_module"]["graph"]
    arguments = {"filename": {"as_string": str(RAN)}, "shared": {"as_bool": True}, "size": {"as_int": 4}}
    inputs = [{"name": name, "arg": value, "kind": 1} for name, value in arguments.items()]
    node = {"target": "torch.ops.aten.from_file.default", "inputs": inputs, "metadata": {}}
    graph["nodes"].append({**node, "outputs": [{"as_tensor": {"name": "mapped"}}]})
    graph["tensor_values"]["mapped"] = graph["tensor_values"]["c_offset"]


PLANTS = (
    *(pickled_weight, pickled_constant, opaque_object, older_weights, older_constants, size, text_in_a_size),
    *(guard, input_name, parameter_name, imported_module, op_on_a_file),
)


@pytest.mark.parametrize("plant", PLANTS)
def test_what_pytorch_would_run_is_refused_by_the_import_and_by_the_peer(torch, parts, plant, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    plant(torch, parts)
    write(parts)
    with pytest.raises(NeedsCode):
        tilegauge.build("net.pt2", dims={"x_0": 3}, output="out")
    with pytest.raises(NeedsCode):
        frameworks.pytorch("net.pt2", torch.get_num_threads(), True)
    assert not RAN.exists() and runs_in_pytorch(torch)
    sys.modules.pop("planted", None)


def test_a_refusal_is_one_line(parts, torch, cli, monkeypatch):
    monkeypatch.setattr("tilegauge.frontends.scripted.run_import", tilegauge.frontends.importer.run_import)
    guard(torch, parts)
    write(parts)
    outcome = cli("build net.pt2 -o out")
    assert outcome.status == 2 and "no code of a model's file is run" in outcome.err and outcome.err.count("\n") == 1
    assert not RAN.exists()


def test_pickled_examples_are_left_unread_and_the_model_is_built(torch, parts):
    parts[EXAMPLES] = pickled(torch, ((Payload(),), {}))
    write(parts)
    (row,) = tilegauge.build("net.pt2", dims={"x_0": 3}, output="out").results
    assert (row["status"], row["checked_against"]) == ("ok", "pytorch")
    assert load_program("net.pt2").example_inputs[0][0].shape == (3, 4)
    assert not RAN.exists() and runs_in_pytorch(torch)


def test_an_ordinary_file_has_its_examples_and_its_answers(torch, parts):
    write(parts)
    plain = torch.export.load("net.pt2")
    older = {"data/weights/model.pt": plain.state_dict, "data/constants/model.pt": plain.constants}
    for others in ({}, {name: pickled(torch, tensors) for name, tensors in older.items()}):
        write(parts | others)
        program = load_program("net.pt2")
        (x,), _ = program.example_inputs
        assert x.tolist() == [[7] * 4] * 3 and torch.equal(program.module()(x)["y"], plain.module()(x)["y"])


def test_compiled_code_is_never_loaded(torch, parts):
    parts["data/aotinductor/model/model.wrapper.so"] = b"no library"
    write(parts)
    assert load_program("net.pt2").graph_signature.user_inputs == ("x",)
    del parts[GRAPH]
    write(parts)
    with pytest.raises(NeedsCode, match="AOTInductor"):
        load_program("net.pt2")


def test_ordinary_sizes_guards_branches_and_names_are_taken(torch):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.heads = torch.nn.ModuleDict({"größe (m-1)": torch.nn.Linear(4, 4)})

        def forward(self, batch, *, image):
            x = self.heads["größe (m-1)"](batch["input-ids"])
            if x.shape[0] % 3 == 0 and max(x.shape[0], 5) < 100:
                x = x[: x.shape[0] // 3]
            with torch.no_grad():
                picked = x[x > 0].sum() * (x.shape[0] ** 0.5)
            x = torch.cond(picked > 0, torch.sin, torch.cos, (torch.einsum("ij,ik->jk", x, x),))
            return {"p(x)": x, "large": torch.nn.functional.interpolate(image, scale_factor=1.5)}

    auto, batch, image = torch.export.Dim.AUTO, {"input-ids": torch.randn(9, 4)}, torch.randn(1, 1, 6, 6)
    shapes = {"batch": {"input-ids": {0: auto}}, "image": {2: auto}}
    torch.export.save(torch.export.export(net := Net(), (batch,), {"image": image}, dynamic_shapes=shapes), "net.pt2")
    program = load_program("net.pt2")
    assert program._guards_code
    torch.testing.assert_close(program.module()(batch, image=image), net(batch, image=image))


def test_a_jax_export_that_calls_into_the_process_is_refused(jax):
    """Such a call takes an address from the file, and jumps there."""
    call = jax.ffi.ffi_call("xla_ffi_python_cpu_callback", jax.ShapeDtypeStruct((4,), np.float32))
    unchecked = [jax.export.DisabledSafetyCheck.custom_call("xla_ffi_python_cpu_callback")]
    exported = jax.export.export(jax.jit(lambda x: call(x)), disabled_checks=unchecked)(normal(4))
    Path("net.jax").write_bytes(exported.serialize())
    with pytest.raises(tilegauge.TilegaugeError, match=r"no code .* xla_ffi_python_cpu_callback"):
        tilegauge.build("net.jax", output="out")
