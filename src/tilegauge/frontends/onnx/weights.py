"""The tensors that an ONNX model keeps in files of their own."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilegauge.core.errors import TilegaugeError

if TYPE_CHECKING:
    from onnx import ModelProto, TensorProto


def _external_tensors(message: Any) -> Iterator[TensorProto]:
    """Yields those anywhere in the message: initializers, attributes, subgraphs and functions."""
    if message.DESCRIPTOR.name == "TensorProto":
        if message.data_location == message.EXTERNAL:
            yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for item in [value] if hasattr(value, "DESCRIPTOR") else value:
                yield from _external_tensors(item)


def _entries(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def weight_files(model: ModelProto, path: Path) -> dict[str, Path]:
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


def load_weights(model: ModelProto, files: Mapping[str, Path], leaving: Container[str] = ()) -> None:
    """Moves the data of the external tensors into the model, but for those whose names are in `leaving`."""
    for tensor in _external_tensors(model):
        if tensor.name not in leaving:
            tensor.raw_data, tensor.data_location = read_data(tensor, files), tensor.DEFAULT
            del tensor.external_data[:]


def read_data(tensor: TensorProto, files: Mapping[str, Path]) -> bytes:
    """Returns the bytes of an external tensor, from one of the files that `weight_files` has allowed."""
    entries = _entries(tensor)
    with files[entries["location"]].open("rb") as stream:
        stream.seek(int(entries.get("offset", 0)))
        data = stream.read(length := int(entries.get("length", -1)))
    if len(data) < length:
        raise ValueError(f"{entries['location']} is cut short")
    return data
