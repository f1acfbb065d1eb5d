"""Compiled modules on disk, found by the hash of all that went into them."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from tilegauge.compiler.build import Binary
from tilegauge.compiler.eviction import SCRATCH_PREFIX
from tilegauge.compiler.gpu_kernel import GpuKernel
from tilegauge.core.digest import file_digest
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import make_folder, remove_folder, write_whole


class BuildCache:
    """Several builds may share one module. A module's name is its hash, so damage is noticed, and compiled over."""

    def __init__(self, root: Path) -> None:
        self._builds, self._modules, self._scratch = (make_folder(root / name) for name in ("builds", "modules", "tmp"))

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A folder on the cache's own file system, so that a module moves in by a rename."""
        try:
            folder = Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=self._scratch))
        except OSError as error:
            raise TilegaugeError(f"cannot write to {self._scratch}: {error.strerror}") from error
        try:
            yield folder
        finally:
            remove_folder(folder)

    def find(self, key: str) -> Binary | None:
        try:
            entry = json.loads((self._builds / f"{key}.json").read_bytes())
            path = self._modules / f"{entry['module']}.vmfb"
            kernels = tuple(GpuKernel(**kernel) for kernel in entry.get("kernels", ()))
            binary = Binary(path, entry["function"], entry["fingerprint"], entry.get("launches", 1), kernels)
            if file_digest(path) != path.stem:
                return None
            for used in (path, self._builds / f"{key}.json"):
                os.utime(used)  # the limit removes what has been unused for longest
            return binary
        except (OSError, ValueError, LookupError, TypeError):
            return None

    def forget(self, key: str) -> None:
        (self._builds / f"{key}.json").unlink(missing_ok=True)

    def adopt(self, module: Path) -> Path:
        return module.replace(self._modules / f"{file_digest(module)}.vmfb")

    def record(self, key: str, binary: Binary) -> None:
        entry = {"module": binary.path.stem, "function": binary.function, "fingerprint": binary.fingerprint}
        on_gpu = {"launches": binary.launches, "kernels": list(map(asdict, binary.kernels))}
        write_whole(self._builds / f"{key}.json", json.dumps(entry | on_gpu))
