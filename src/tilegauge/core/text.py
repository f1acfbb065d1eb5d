"""Turns the bytes of a user's text file into text."""

from pathlib import Path

from charset_normalizer import from_bytes

from tilegauge.core.errors import TilegaugeError

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]


def decode(data: bytes, path: Path) -> str:
    """Returns the text without its byte order mark. `path` names the file in an error."""
    # A table is mostly digits and punctuation, which the default threshold takes for a wrong decoding.
    best = from_bytes(data, cp_isolation=_ENCODINGS, threshold=10.0).best()
    if best is None:
        raise TilegaugeError(f"{path} is not text in UTF-8, UTF-16 or cp1252; save it as UTF-8")
    return str(best)
