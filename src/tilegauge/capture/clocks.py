"""Turns device ticks into nanoseconds, by a line through each device's first and last clock sample."""

from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from tilegauge.capture.bundle import Bundle
from tilegauge.capture.columns import Array, Groups, Table, has_flag

HAS_TICK, HAS_DRIVER_TIME, HAS_BRACKET, UNALIGNED = 1, 2, 8, 16
_INT64_LIMIT = 2**63


class ClockFit(NamedTuple):
    first_sample_id: int
    last_sample_id: int
    first_tick: int
    first_ns: int
    tick_span: int
    span_ns: int

    def duration_ns(self, ticks: int) -> int:
        # The product needs more than 64 bits, so this is done on Python's integers.
        return (ticks * self.span_ns + self.tick_span // 2) // self.tick_span

    def time_ns(self, tick: int) -> int:
        distance_ns = self.duration_ns(abs(tick - self.first_tick))
        return self.first_ns + (distance_ns if tick >= self.first_tick else -distance_ns)


Fits: TypeAlias = dict[int, ClockFit]


def fit_clocks(bundle: Bundle, clock: Literal["driver", "host", "either"] = "driver") -> Fits:
    """The fit for each device that has one.

    The driver's CPU clock gives the durations in reports. Only the host clock lines up with host events.
    `either` takes the host clock where the driver's was not sampled.
    """
    samples = bundle.columns("clock_correlations", bundle.records("clock_correlations").names)
    begin, end, driver_ns = samples["host_time_begin_ns"], samples["host_time_end_ns"], samples["host_cpu_timestamp_ns"]
    driver = (has_flag(samples, HAS_DRIVER_TIME) & (driver_ns < _INT64_LIMIT), driver_ns)
    host = (has_flag(samples, HAS_BRACKET) & (begin >= 0) & (end >= begin), begin + (end - begin) // 2)
    choices = {"driver": [driver], "host": [host], "either": [driver, host]}[clock]
    has_tick = has_flag(samples, HAS_TICK)
    devices = Groups(samples["physical_device_ordinal"])
    aligned = devices.sum(has_flag(samples, UNALIGNED)) == 0
    fits = {}
    for first, last in zip(devices.first[aligned].tolist(), devices.last[aligned].tolist(), strict=True):
        times = next((times for known, times in choices if known[first] and known[last]), None)
        if times is None or not (has_tick[first] and has_tick[last]):
            continue
        ids, ticks, ns = (
            column[[first, last]].tolist() for column in (samples["sample_id"], samples["device_tick"], times)
        )
        if ticks[1] > ticks[0] and ns[1] > ns[0]:
            fit = ClockFit(ids[0], ids[1], ticks[0], ns[0], ticks[1] - ticks[0], ns[1] - ns[0])
            fits[int(samples["physical_device_ordinal"][first])] = fit
    return fits


def _convert(fits: Fits, devices: Array, ticks: Array, convert: Callable[[ClockFit, int], int]) -> tuple[Array, Array]:
    pairs = zip(devices.tolist(), ticks.tolist(), strict=True)
    values = [convert(fits[device], tick) if device in fits else _INT64_LIMIT for device, tick in pairs]
    known = [abs(value) < _INT64_LIMIT for value in values]
    kept = [value if fits_64_bits else 0 for value, fits_64_bits in zip(values, known, strict=True)]
    return np.array(kept, dtype=np.int64), np.array(known, dtype=bool)


def durations_ns(fits: Fits, devices: Array, ticks: Array) -> tuple[Array, Array]:
    """Numbers of ticks as nanoseconds, and which of them could be converted. The others are 0."""
    return _convert(fits, devices, ticks, ClockFit.duration_ns)


def times_ns(fits: Fits, devices: Array, ticks: Array) -> tuple[Array, Array]:
    """Points in time, as `durations_ns` does lengths of time."""
    return _convert(fits, devices, ticks, ClockFit.time_ns)


def fit_columns(fits: Fits, devices: Array) -> Table:
    """The fit of each row's device; zeros where there is none."""
    groups = Groups(devices)
    found = [fits.get(device) for device in devices[groups.first].tolist()]
    ns_per_tick = np.array([float(fit.span_ns) / float(fit.tick_span) if fit else 0.0 for fit in found])
    table = {
        "clock_fit_available": ns_per_tick > 0,
        "ns_per_tick": ns_per_tick,
        "tick_frequency_hz": np.array([1e9 / value if value else 0.0 for value in ns_per_tick.tolist()]),
        "clock_fit_first_sample_id": np.array([fit.first_sample_id if fit else 0 for fit in found], dtype=np.uint64),
        "clock_fit_last_sample_id": np.array([fit.last_sample_id if fit else 0 for fit in found], dtype=np.uint64),
    }
    return {name: column[groups.ids] for name, column in table.items()}
