"""Times a decoder as it is used: a prompt, and then one token after another with the cache fed back."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

import numpy as np

from tilegauge.core.cases import Case
from tilegauge.frontends.decoder import Decoder
from tilegauge.frontends.scenario import Scenario
from tilegauge.records.schema import DecodingRate, Generation
from tilegauge.runtime import hostlock
from tilegauge.runtime.backend import Executable
from tilegauge.runtime.runner import Runner

MOST_GENERATION_S = 8.0  # to set aside; no further round starts after half of it
_LENGTHS, _STEPS, _ROUNDS = 4, 8, 5


def time_generation(
    runner: Runner, scenario: Scenario, module: Executable, peer: Executable | None, timeout_s: float
) -> Generation:
    """Runs a few steps at each of some cache lengths, from the longest prompt's to the longest of any case."""
    decoder, cases = scenario.decoder, scenario.timed(scenario.cases())
    assert decoder
    runs = _runs(decoder, cases, is_new_open=any(axis.name == decoder.new for axis in scenario.open_axes))
    callees = [replace(scenario.callee(one), fed_back=decoder.cache) for one in (module, peer) if one]
    times_ns: dict[tuple[int, int], list[int]] = defaultdict(list)  # by the numbers of the run and of the callee
    with hostlock.alone():
        end = time.monotonic() + MOST_GENERATION_S / 2
        for _ in range(_ROUNDS):
            for run, (first, *later) in enumerate(runs):
                for number, callee in enumerate(callees):
                    times_ns[run, number] += runner.generate(callee, first, later, timeout_s)[bool(later) :]
            if time.monotonic() > end:
                break
        memory_gbps = runner.roofs()["memory_gbps"] if runner.runtime.driver.startswith("local") else None
    generation: Generation = {"decoding": []}
    steps_gbps = []
    for run, steps in enumerate(runs if times_ns[0, 0] else ()):
        own_ns, *peer_ns = (median(times_ns[run, number]) for number in range(len(callees)))
        shapes = steps[len(steps) // 2].shapes
        if not steps[1:]:
            generation |= {"prompt_tokens": decoder.new_of(shapes), "first_token_ns": own_ns}
            if peer_ns:
                generation["peer_first_token_ns"] = peer_ns[0]
            continue
        tokens = decoder.new_of(shapes) * shapes[0][0]
        rate: DecodingRate = {"cache_tokens": decoder.past_of(shapes), "tokens_per_s": round(tokens * 1e9 / own_ns, 1)}
        if peer_ns:
            rate["peer_tokens_per_s"] = round(tokens * 1e9 / peer_ns[0], 1)
        if scenario.usage:
            # The weights and the cache are read. A module that copies the cache does more, to no avail.
            cache_bytes = sum(steps[len(steps) // 2].inputs[at].nbytes for _, at in decoder.cache)
            rate["gbps"] = round((scenario.usage.weight_bytes + cache_bytes) / own_ns, 1)
            steps_gbps.append(rate["gbps"])
        generation["decoding"].append(rate)
    if memory_gbps and scenario.usage:
        # No step beats the memory, so a faster one shows that the measurement of the roof met a slow spell.
        generation["memory_gbps"] = roof = max([memory_gbps, *steps_gbps])
        for rate, gbps in zip(generation["decoding"], steps_gbps, strict=True):
            rate["bandwidth_percent"] = round(100 * gbps / roof, 1)
    return generation


def _runs(decoder: Decoder, cases: Sequence[Case], is_new_open: bool) -> list[list[Case]]:
    """Returns the calls of each run: the prompt alone, if the module takes one, and then steps."""
    prompt = max(decoder.new_of(case.shapes) for case in cases)
    new = 1 if is_new_open else prompt
    longest = max(decoder.past_of(case.shapes) + decoder.new_of(case.shapes) for case in cases)
    last = max(0, longest - (_STEPS + 1) * new)
    starts = dict.fromkeys(np.linspace(min(prompt, last), last, _LENGTHS).astype(int).tolist())
    runs = [[decoder.step(cases, prompt, 0, 0)]] if is_new_open and prompt > 1 else []
    for start in starts:
        first, *later = (decoder.step(cases, new, start, step) for step in range(_STEPS + 1))
        runs.append([first, *(decoder.with_constants_of(first, step) for step in later)])
    return runs
