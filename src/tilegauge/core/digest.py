"""Keys for the caches."""

import hashlib
import json
from functools import lru_cache
from pathlib import Path


def digest(*parts: object) -> str:
    """A hash of JSON values and bytes."""
    hasher = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else json.dumps(part, sort_keys=True).encode()
        hasher.update(len(data).to_bytes(8, "little"))
        hasher.update(data)
    return hasher.hexdigest()[:32]


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:32]


def content_digest(path: Path) -> str:
    """The file's hash. A model is large and is in many keys, so it is read again only once it has changed."""
    facts = path.stat()
    return _digest_at(path, facts.st_ino, facts.st_size, facts.st_ctime_ns)


@lru_cache(maxsize=256)
def _digest_at(path: Path, *version: int) -> str:
    return file_digest(path)
