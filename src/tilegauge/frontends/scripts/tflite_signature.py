"""Writes one signature of a .tflite file as a file of its own: `MODEL SIGNATURE OUTPUT`."""

import sys
from pathlib import Path
from typing import Any

from ai_edge_litert.tools import flatbuffer_utils

from tilegauge.core.files import write_whole
from tilegauge.frontends.scripted import failing_in_one_line
from tilegauge.frontends.scripts.tflite import keep_subgraph, op_name, read_model


def keep_signature(model: Any, key: str) -> None:
    (signature,) = [one for one in model.signatureDefs if (one.signatureKey or b"").decode() == key]
    for entry in (model.subgraphs[one.subgraphIndex] for one in model.signatureDefs):
        if len(model.signatureDefs) > 1 and any(op_name(model, op) == "ASSIGN_VARIABLE" for op in entry.operators):
            raise ValueError(
                "its signatures share variables that they change, and each is built as a module of its own"
            )
    keep_subgraph(model, signature.subgraphIndex)
    model.signatureDefs, signature.subgraphIndex = [signature], 0


if __name__ == "__main__":
    with failing_in_one_line():
        keep_signature(model := read_model(Path(sys.argv[1])), sys.argv[2])
        write_whole(Path(sys.argv[3]), bytes(flatbuffer_utils.convert_object_to_bytearray(model)))
