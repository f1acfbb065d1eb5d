"""What the cache holds."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from tilegauge.compiler.eviction import entries, limit_bytes, store_files


def describe_cache(root: Path) -> dict[str, Any]:
    parts: dict[str, dict[str, int]] = {}
    sizes = [(entry.path.parent.name, entry.size_bytes) for entry in entries(root)]
    for name, size_bytes in [*sizes, *(("trials", path.stat().st_size) for path in store_files(root))]:
        part = parts.setdefault(name, {"entries": 0, "size_bytes": 0})
        part["entries"] += 1
        part["size_bytes"] += size_bytes
    total = sum(size_bytes for _, size_bytes in sizes)
    return {"path": str(root), "size_bytes": total, "limit_bytes": limit_bytes(), "parts": dict(sorted(parts.items()))}
