"""Holds arrays to those of several right runs, in every element."""

from dataclasses import dataclass

import numpy as np

_SLACK = 2  # times the spread of the nudged runs


@dataclass(frozen=True)
class Verdict:
    fault: str = ""
    allowance: str = ""  # why the call was not held to the framework's answer


def nudged(rng, array, step, floor=0.0):
    """Returns the floats moved at random by up to `step` times their size plus `floor`."""
    wide = array.astype(np.float64)
    with np.errstate(all="ignore"):
        moved = wide + rng.uniform(-step, step, array.shape) * (np.abs(wide) + floor)
        return np.where(np.isfinite(wide), moved, wide).astype(array.dtype)


def rounding_step(dtype):
    """Returns how far one op may move a value: 16 roundings of f32, or 2 of f16, which is computed in f32."""
    return 2.0**-10 if dtype == np.float16 else 2.0**-20


def misfits(ours, answers, nudged_answers):
    """Returns which elements no right run supports.

    `answers` are the framework's. `nudged_answers` show how far rounding moves each element. A value is right if it
    lies among those, or as near to an answer as they lie to each other. A NaN or an infinity must be some run's own.
    """
    kind, runs = ours.dtype.kind, [*answers, *nudged_answers]
    is_exact = np.any([(ours == run) | ((ours != ours) & (run != run)) for run in runs], axis=0)
    if not nudged_answers:
        return ~is_exact
    wide, spread = ours.astype(np.float64), np.array(nudged_answers, np.float64)
    low = np.min(spread, axis=0, where=np.isfinite(spread), initial=np.inf)
    high = np.max(spread, axis=0, where=np.isfinite(spread), initial=-np.inf)
    with np.errstate(invalid="ignore"):
        slack = _SLACK * np.maximum(high - low, 0) + np.finfo(np.float32).tiny if kind == "f" else 0
        is_near = (low - slack <= wide) & (wide <= high + slack) & ((kind == "f") | (low < high))
        for answer in answers if kind == "f" else ():
            is_near |= np.abs(wide - answer) <= slack
    return ~(is_exact | is_near)


def difference(ours, answers, nudged_answers):
    """Returns how these outputs differ from the first of the answers, or nothing if they are right.

    All are dictionaries by the outputs' names.
    """
    if list(ours) != list(answers[0]):
        return f"the outputs are {list(ours)}, not {list(answers[0])}"
    for name, theirs in answers[0].items():
        own = ours[name]
        if (own.dtype, own.shape) != (theirs.dtype, theirs.shape):
            return f"{name} is {own.dtype}{list(own.shape)}, not {theirs.dtype}{list(theirs.shape)}"
        runs = ([run[name] for run in some if run[name].shape == own.shape] for some in (answers, nudged_answers))
        if (wrong := misfits(own, *runs)).any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            return f"{name}{list(at)} is {own[at]}, not {theirs[at]}; {wrong.sum()} of {own.size} values are wrong"
    return ""


def settled_difference(ours, answers, nudged_run):
    """Returns the same, with as many calls of `nudged_run` as it takes to tell a rare tie from a fault."""
    runs = []
    for count in (0, 3, 20, 200):
        runs += [nudged_run() for _ in range(count - len(runs))]
        if not (found := difference(ours, answers, list(filter(None, runs)))):
            return ""
    return found
