"""Compares outputs with the expected answer, and says where and by how much they differ."""

from collections.abc import Sequence

import numpy as np

from tilegauge.core.cases import Array, Expected


def wrong_elements(output: Array, expected: Expected) -> Array:
    wanted = expected.values
    if np.ndim(expected.tolerance) == 0 and expected.tolerance == 0:
        wrong = np.asarray(output != wanted)
    else:
        working = np.float32 if output.dtype == wanted.dtype == np.float32 else np.float64
        with np.errstate(invalid="ignore", over="ignore"):
            error = output.astype(working, copy=False) - wanted.astype(working, copy=False)
            wrong = np.asarray(~(np.abs(error) <= expected.tolerance))
    if wrong.any():
        # An infinity or a NaN is right where the same is expected.
        wrong = wrong & ~((output == wanted) | ((output != output) & (wanted != wanted)))
    return wrong


def any_finite(outputs: Sequence[Array]) -> bool:
    """Outputs that agree on nothing but NaN and infinity prove nothing."""
    return any(np.isfinite(output).any() for output in outputs)


def describe_mismatch(outputs: Sequence[Array], expected: Sequence[Expected]) -> str | None:
    if len(outputs) != len(expected):
        return f"{len(outputs)} outputs, where {len(expected)} were expected"
    for number, (output, wanted) in enumerate(zip(outputs, expected, strict=True)):
        which = f"output {number}: " if len(outputs) > 1 else ""
        if output.shape != wanted.values.shape:
            return f"{which}the shape is {list(output.shape)}, not {list(wanted.values.shape)}"
        wrong = wrong_elements(output, wanted)
        if wrong.any():
            return which + _describe(output, wanted, wrong)
    return None


def _describe(output: Array, expected: Expected, wrong: Array) -> str:
    with np.errstate(invalid="ignore"):
        error = np.abs(output.astype(np.float64) - expected.values.astype(np.float64))
    worst = np.unravel_index(np.argmax(np.where(wrong, np.nan_to_num(error, nan=np.inf), -1)), wrong.shape)
    box = []
    for axis in range(wrong.ndim):
        hits = np.flatnonzero(wrong.any(axis=tuple(other for other in range(wrong.ndim) if other != axis)))
        box.append(f"{hits[0]}:{hits[-1] + 1}")
    allowed = float(np.broadcast_to(expected.tolerance, wrong.shape)[worst])
    return (
        f"{np.count_nonzero(wrong)} of {wrong.size} values are wrong, within [{', '.join(box)}]; "
        f"{[int(index) for index in worst]} is {float(output[worst]):.8g}, not {float(expected.values[worst]):.8g} "
        f"(off by {float(error[worst]):.3g}, {allowed:.2g} allowed)"
    )
