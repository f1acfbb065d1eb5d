"""The tensors that an ONNX model keeps in files of their own."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tilegauge.core.errors import TilegaugeError


def _external_tensors(message: Any) -> Iterator[Any]:
    """Yields those anywhere in the message: initializers, attributes, subgraphs and functions."""
    if message.DESCRIPTOR.name == "TensorProto":
        if message.data_location == message.EXTERNAL:
            yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for item in [value] if hasattr(value, "DESCRIPTOR") else value:
                yield from _external_tensors(item)


def _entries(tensor: Any) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def weight_files(model: Any, path: Path) -> dict[str, Path]:
    """Returns each file, by the name that the model has for it. A model may not read files from anywhere else.

    In Hugging Face's cache, the model and its weights are both links into one folder.
    """
    folders, files = (path.parent.resolve(), path.resolve().parent), {}
    for name in {_entries(tensor).get("location", "") for tensor in _external_tensors(model)}:
        file = files[name] = path.parent / name
        if not file.is_file():
            raise TilegaugeError(f"{path} keeps its weights in {file}, which is missing; put it beside the model")
        leaves_folder = Path(name).is_absolute() or ".." in Path(name).parts
        if leaves_folder or not any(map(file.resolve().is_relative_to, folders)):
            raise TilegaugeError(f"{path} keeps its weights outside its folder, in {file.resolve()}; copy them there")
    return files


def set_aside(model: Any, most_elements: int) -> dict[str, bytes]:
    """Takes the data out of the graph's larger initializers, which then pass for external. Returns it by name."""
    held = {}
    for tensor in model.graph.initializer:
        if len(tensor.dims) > 1 and math.prod(tensor.dims) > most_elements and tensor.HasField("raw_data"):
            held[tensor.name], tensor.data_location = tensor.raw_data, tensor.EXTERNAL
            tensor.ClearField("raw_data")
    return held


def load_weights(
    model: Any, files: Mapping[str, Path], held: dict[str, bytes], most_elements: float = math.inf
) -> None:
    """Moves the external tensors into the model: all vectors, and the others of up to so many elements."""
    for tensor in _external_tensors(model):
        if len(tensor.dims) <= 1 or math.prod(tensor.dims) <= most_elements:
            tensor.raw_data = held.pop(tensor.name) if tensor.name in held else _read(_entries(tensor), files)
            tensor.data_location = tensor.DEFAULT
            del tensor.external_data[:]


def _read(entries: Mapping[str, str], files: Mapping[str, Path]) -> bytes:
    with files[entries["location"]].open("rb") as stream:
        stream.seek(int(entries.get("offset", 0)))
        data = stream.read(length := int(entries.get("length", -1)))
    if len(data) < length:
        raise ValueError(f"{entries['location']} is cut short")
    return data
