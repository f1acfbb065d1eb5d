"""Finds the model that a delivered folder was made from, so that its framework can run beside the folder's module."""

from pathlib import Path

from tilegauge.core.cases import Peer
from tilegauge.core.digest import content_digest, digest
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.settings import Settings
from tilegauge.frontends.delivered import Delivered
from tilegauge.frontends.formats import IMPORTERS, needs_import
from tilegauge.frontends.mlir_file import Mlir
from tilegauge.frontends.tflite_signatures import each_signature, with_one_signature
from tilegauge.records.result import listing_of


def model_digest(framework: Peer) -> str:
    assert isinstance(framework.model, Path)
    return digest(*map(content_digest, [framework.model, *(file for _, file in framework.weights)]))


def framework_of(delivered: Delivered, settings: Settings) -> Peer:
    """The result beside the folder has the model's path, as it was given. The file there must still be the same."""
    parent, listing = delivered.folder.resolve().parent, listing_of(delivered.folder)
    named = Path(listing[1].get("path", "")) if listing else None
    if not (delivered.manifest.model_digest and named and needs_import(named)):
        raise TilegaugeError(f"--peer runs the model in its framework, and {delivered.folder} names no model's file")
    for path in filter(Path.is_file, dict.fromkeys(folder / named for folder in (Path.cwd(), *parent.parents))):
        for problem in each_signature(Mlir(path)):
            graph = IMPORTERS[path.suffix.lower()].read_graph(with_one_signature(problem, settings)[1])
            if graph.framework and model_digest(graph.framework) == delivered.manifest.model_digest:
                return graph.framework
    raise TilegaugeError(f"--peer needs {named} as it was when {delivered.folder} was made, and it is gone or changed")
