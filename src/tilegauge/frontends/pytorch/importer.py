"""PyTorch to MLIR, through the importer in IREE's own wheel."""

import json
from collections.abc import Sequence
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tilegauge.core.cases import Peer
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.version import VERSION
from tilegauge.frontends.importer import Graph, Port, Sizes, run_import
from tilegauge.frontends.mlir_file import Mlir

_REVISION = 1  # of what the import writes; a cached import of another revision is not used
_READING_S = 600


def _run_program(path: Path, arguments: Sequence[str], timeout_s: float) -> None:
    remedy = "write it with torch.export.save, by this PyTorch"
    run_import("tilegauge.frontends.pytorch.program", path, arguments, timeout_s, remedy)


def read_graph(path: Path) -> Graph:
    if not find_spec("torch"):
        raise TilegaugeError('.pt2 files need the "torch" extra; run `pip install torch`')
    with TemporaryDirectory() as scratch:
        _run_program(path, [f"{scratch}/graph.json"], _READING_S)
        found = json.loads(Path(scratch, "graph.json").read_bytes())
    inputs, outputs = (
        tuple(Port(name, dtype, tuple(sizes)) for name, dtype, sizes in found[key]) for key in ("inputs", "outputs")
    )
    release = f"{metadata.version('torch')} {VERSION} {_REVISION}"
    return Graph(inputs, outputs, frozenset(found["nodes"]), Peer("pytorch", model=path), release)


def write_mlir(path: Path, shapes: Sequence[Sizes], output: Path, timeout_s: float) -> None:
    _run_program(path, [str(output), json.dumps(shapes)], timeout_s)


def cut_out(path: Path, shapes: Sequence[Sizes], node: str, folder: Path, timeout_s: float) -> str | None:
    """An exported program holds a layer's ops, and not the layer, so none can be written alone."""
    return None


def exported(module: Any, example_inputs: Sequence[Any], folder: Path) -> Mlir:
    """Saves an `nn.Module` in the folder, and returns it as a problem whose one case is the examples."""
    if not hasattr(module, "named_parameters") or not isinstance(example_inputs, tuple | list):
        raise TilegaugeError("example_inputs is a tuple of tensors, and goes with one torch.nn.Module")
    if any(part.training for part in module.modules()):
        raise TilegaugeError("the module is in training mode; call its eval() first")
    import torch

    tensors, path = tuple(map(torch.as_tensor, example_inputs)), folder / "module.pt2"
    torch.export.save(torch.export.export(module, tensors), path)
    return Mlir(path, inputs=[tensor.numpy(force=True) for tensor in tensors], name=type(module).__name__)
