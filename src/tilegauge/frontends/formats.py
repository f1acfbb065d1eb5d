"""The formats that a model's source may have. A file of any other suffix goes to IREE as it is."""

from pathlib import Path

from tilegauge.core.errors import TilegaugeError
from tilegauge.core.units import either
from tilegauge.frontends.importer import Importer
from tilegauge.frontends.onnx import importer as onnx_importer
from tilegauge.frontends.scripted import ScriptedImporter

PYTORCH = ScriptedImporter(
    script="tilegauge.frontends.scripts.pytorch",
    framework="pytorch",
    extra="torch",
    packages=("torch",),
    remedy="write it with torch.export.save, by this PyTorch",
    revision=11,
)
JAX = ScriptedImporter(
    script="tilegauge.frontends.scripts.jax",
    framework="jax",
    extra="jax",
    packages=("jax", "flatbuffers"),
    remedy="it must hold the bytes of jax.export.export(...).serialize()",
    revision=5,
)
TFLITE = ScriptedImporter(
    script="tilegauge.frontends.scripts.tflite",
    framework="litert",
    extra="tflite",
    packages=("ai-edge-litert", "tosa-converter-for-tflite"),
    remedy="convert it with built-in ops alone, in float or with full integer quantization",
    revision=5,
)
IMPORTERS: dict[str, Importer] = {".onnx": onnx_importer, ".pt2": PYTORCH, ".tflite": TFLITE, ".jax": JAX}
SOURCE_SUFFIXES = (*IMPORTERS, ".mlir", ".mlirbc")
SOURCE_FILES = either(SOURCE_SUFFIXES)

_FROM_PYTORCH = 'in Python, `torch.export.save(torch.export.export(module, example_inputs), "model.pt2")` writes one'
_FROM_KERAS = 'in Python, `keras.saving.load_model(path).export("model.tflite", format="litert")` writes one'
_FROM_TENSORFLOW = "`python -m tf2onnx.convert --saved-model FOLDER --output model.onnx` writes one"
_WEIGHTS_ALONE = "it holds only weights, which `--parameters` gives to a model that reads them"
_WAYS_IN = {
    **dict.fromkeys((".pt", ".pth", ".ckpt", ".pte"), _FROM_PYTORCH),
    **dict.fromkeys((".keras", ".h5"), _FROM_KERAS),
    **dict.fromkeys((".safetensors", ".gguf", ".irpa"), _WEIGHTS_ALONE),
    **dict.fromkeys((".ort", ".engine", ".plan", ".xml"), "give the ONNX file that it was made from"),
    ".pb": _FROM_TENSORFLOW,
    ".stablehlo": "rename StableHLO's text to .mlir, and its bytecode to .mlirbc",
}


def is_source(path: Path) -> bool:
    return path.suffix.lower() in SOURCE_SUFFIXES


def needs_import(path: Path) -> bool:
    """A file that needs an import is always a whole model, and its sizes may have names."""
    return path.suffix.lower() in IMPORTERS


def refuse_other_model(path: Path) -> None:
    """Says how a model in a format that we do not read becomes one that we do."""
    suffix = ".pb" if (path / "saved_model.pb").is_file() else path.suffix.lower()
    if way_in := _WAYS_IN.get(suffix):
        raise TilegaugeError(f"{path} is not a {SOURCE_FILES} file; {way_in}")


def require_source(path: Path) -> None:
    refuse_other_model(path)
    if not is_source(path):
        raise TilegaugeError(f"{path} is not a {SOURCE_FILES} file")
