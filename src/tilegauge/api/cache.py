"""What the cache holds."""

from pathlib import Path
from typing import NotRequired, TypedDict

from tilegauge.compiler.eviction import entries, limit_bytes, store_files


class CachePart(TypedDict):
    entries: int
    size_bytes: int


class CacheFacts(TypedDict):
    path: str
    size_bytes: int
    limit_bytes: int
    parts: dict[str, CachePart]
    freed_bytes: NotRequired[int]


def describe_cache(root: Path) -> CacheFacts:
    parts: dict[str, CachePart] = {}
    sizes = [(entry.path.parent.name, entry.size_bytes) for entry in entries(root)]
    for name, size_bytes in [*sizes, *(("trials", path.stat().st_size) for path in store_files(root))]:
        part = parts.setdefault(name, {"entries": 0, "size_bytes": 0})
        part["entries"] += 1
        part["size_bytes"] += size_bytes
    total = sum(size_bytes for _, size_bytes in sizes)
    return {"path": str(root), "size_bytes": total, "limit_bytes": limit_bytes(), "parts": dict(sorted(parts.items()))}
