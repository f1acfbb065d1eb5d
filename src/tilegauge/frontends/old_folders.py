"""Works out what the manifest of an older folder lacks, from its other files and from its row in the result beside it.

Format 0 has no manifest. Format 1 has no number, and knows nothing of precision, bounds, guards or state.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tilegauge.compiler.install import find_toolchain, try_flags
from tilegauge.compiler.recipe import FLAGS_FILE, SOURCES
from tilegauge.core.cpu_features import usable_features
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import read_whole
from tilegauge.core.machine import usable_cores
from tilegauge.frontends.ops.fields import OPS, fields_of
from tilegauge.frontends.signature import choose_function, is_scalar
from tilegauge.ir.marks import REWRITES_FILE
from tilegauge.ir.reading.interface import exported_types, read_interfaces
from tilegauge.ir.reading.nesting import parse_foreign
from tilegauge.ir.types import parse_type
from tilegauge.records.result import listing_of
from tilegauge.runtime.worker.runtime import ELEMENT_TYPES

_TARGET_FLAG = r"--iree-(?:hal-[\w-]*target|llvmcpu-target|(?:cuda|hip|rocm|vulkan)-target)\S*"
_DRIVERS = {"vulkan-spirv": "vulkan", "cuda": "cuda", "rocm": "hip"}  # by the compiler's backend


def target_flags(folder: Path) -> list[str]:
    """Returns a folder's flags that say what it is compiled for."""
    return re.findall(_TARGET_FLAG, read_whole(folder / FLAGS_FILE).decode(errors="replace"))


def migrated(folder: Path, fields: Mapping[str, Any]) -> dict[str, Any]:
    row = _row(folder)
    if fields.get("format") == 0:
        fields = _first_format(folder, row)
    source, rewrites = b"".join(_content(folder / name) for name in SOURCES), _content(folder / REWRITES_FILE)
    rounds = (
        row["settings"].get("precision") == "bf16" if row else b"bf16" in rewrites and "bfloat16" not in str(fields)
    )
    op = row.get("op", "")
    return {
        "parameters": [],
        "dims": {},
        "fixed_dims": row.get("dims", {}),
        "precision": "bf16" if rounds else "f32",
        "bounds": {"rtol": None, "atol": None},
        "guards": [],
        "changed_inputs": [],
        "has_state": bool(re.search(rb"global[._]store", source)),  # bytecode spells the names of its ops too
        "fed_back": [],
        "kernel": {key: row[key] for key in ("op", *fields_of(op)) if key in row} if op in OPS else None,
        **fields,
    }


def _content(path: Path) -> bytes:
    return read_whole(path) if path.is_file() else b""


def _row(folder: Path) -> dict[str, Any]:
    """Returns the folder's row with the `settings` and the `machine` of its run, or nothing if it was moved alone."""
    if not (listing := listing_of(folder)):
        return {}
    result, row = listing
    return {"settings": result.settings, "machine": result.machine, **row, **row.get("run", {})}


def _first_format(folder: Path, row: Mapping[str, Any]) -> dict[str, Any]:
    """The source tells the ports, and the compiler what the flags stand for."""
    sources = [folder / name for name in SOURCES if (folder / name).is_file()]
    if not sources:
        raise TilegaugeError(f"{folder} has no manifest, and no source that tells its inputs; tune the model again")
    module = parse_foreign(sources[0])
    interfaces = read_interfaces(module)
    function = choose_function(list(interfaces), row.get("function")).removesuffix("$async")
    arguments, declared = interfaces[function]
    results = [str(type) for type in exported_types(module, function)] or declared
    flags = target_flags(folder)
    described = try_flags(find_toolchain(), flags).output
    target = dict(re.findall(r'\b(arch|cpu|cpu_features|target_triple) = "([^"]*)', described))
    architecture = target.get("target_triple", "").partition("-")[0]
    # Nothing tells what another machine's `host` had.
    is_named = not any(flag.endswith("=host") for flag in flags)
    signs = {word[1:]: word[0] for word in target.get("cpu_features", "").split(",") if word and is_named}
    return {
        "inputs": [_port("input", at, type) for at, type in enumerate(arguments)],
        "outputs": [_port("output", at, type) for at, type in enumerate(results)],
        "function": function,
        "threads": row["settings"]["threads"] if row else usable_cores(),
        "cpu_features": usable_features(architecture, [name for name in signs if signs[name] == "+"]),
        "iree": row["machine"]["iree_compiler"] if row else "unknown",
        "driver": next((driver for name, driver in _DRIVERS.items() if f'<"{name}"' in described), "local-task"),
        "arch": target.get("cpu") or target.get("arch", ""),
        "architecture": architecture or None,
    }


def _port(kind: str, at: int, type: str) -> dict[str, Any]:
    if not (parsed := parse_type(type)):
        raise TilegaugeError(f"{kind} {at} has the type {type}, which is not supported")
    sizes, dtype = parsed[0], parsed[1].numpy_name
    shape = [f"{at}:{axis}" if size is None and kind == "input" else size for axis, size in enumerate(sizes)]
    port = {"name": f"{kind}{at}", "dtype": dtype, "shape": None if is_scalar(type) else shape}
    return {**port, "element_type": ELEMENT_TYPES[dtype]}
