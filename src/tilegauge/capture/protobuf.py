"""Encodes many protocol buffer messages of one shape at a time, a message in each row of a matrix."""

from typing import NamedTuple

import numpy as np

from tilegauge.capture.columns import Array

_VARINT, _FIXED64, _DELIMITED = 0, 1, 2


class Encoded(NamedTuple):
    """Bytes, and which of them each row keeps. A single row stands for the same bytes in every row."""

    data: Array
    kept: Array

    def only(self, rows: Array) -> "Encoded":
        """Empty in the other rows."""
        return Encoded(self.data, self.kept & rows[:, None])

    def tobytes(self) -> bytes:
        return np.broadcast_to(self.data, self.kept.shape)[self.kept].tobytes()


def _literal(data: bytes) -> Encoded:
    return Encoded(np.frombuffer(data, np.uint8)[None], np.ones((1, len(data)), dtype=bool))


def _varint(values: Array | int) -> Encoded:
    numbers = np.atleast_1d(values).astype(np.uint64)
    width = max(1, -(-int(numbers.max()).bit_length() // 7))
    rest = numbers[:, None] >> np.arange(0, 7 * width, 7, dtype=np.uint64)
    kept = rest != 0
    kept[:, 0] = True
    return Encoded((rest.astype(np.uint8) & 0x7F) | ((rest > 0x7F).view(np.uint8) << 7), kept)


def join(*parts: Encoded) -> Encoded:
    rows = max(len(part.kept) for part in parts)
    data, kept = (
        np.concatenate([np.broadcast_to(matrix, (rows, matrix.shape[1])) for matrix in matrices], axis=1)
        for matrices in zip(*parts, strict=True)
    )
    return Encoded(data, kept)


def integer(field: int, values: Array | int) -> Encoded:
    return join(_varint(field << 3 | _VARINT), _varint(values))


def fixed64(field: int, values: Array) -> Encoded:
    """`values` are 64-bit integers or floats."""
    data = values.astype(values.dtype.newbyteorder("<")).view(np.uint8).reshape(-1, 8)
    return join(_varint(field << 3 | _FIXED64), Encoded(data, np.ones(data.shape, dtype=bool)))


def message(field: int, *parts: Encoded) -> Encoded:
    body = join(*parts)
    return join(_varint(field << 3 | _DELIMITED), _varint(np.count_nonzero(body.kept, axis=1)), body)


def string(field: int, text: str) -> Encoded:
    return message(field, _literal(text.encode(errors="replace")))
