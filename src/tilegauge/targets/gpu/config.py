"""One point of a GPU's space."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

_SIZES = re.compile(
    r" (?P<tile_m>[1-9]\d*)x(?P<tile_n>[1-9]\d*)x(?P<tile_k>[1-9]\d*)"
    r" (?:warps=(?P<warps>\d+) stages=(?P<stages>\d+)|\w+=(?P<part_m>[1-9]\d*)x(?P<part_n>[1-9]\d*))"
    r"(?:.* slices=(?P<slices>\d+))?"
)


@dataclass(frozen=True)
class GpuConfig:
    """A workgroup computes `tile_m` by `tile_n` results, `tile_k` terms at a time. `form` is `default`, or:

    - simt: each thread computes a subtile, from operands that it reads where they lie.
    - shared: the same, once the workgroup has copied the operands' tiles into shared memory.
    - mma: each subgroup computes a subtile with a matrix instruction, from shared memory.
    - triton: Triton shares the tile out among `warps`, and has the loads of `stages` steps under way at once.
    """

    form: str
    # `im2col` copies a convolution's windows out, `igemm` gathers them tile by tile, and `nhwc` transposes images.
    windows: str = ""
    instruction: str = ""
    tile_m: int = 0
    tile_n: int = 0
    tile_k: int = 0
    part_m: int = 0  # the subtile of a thread or a subgroup, under its released JSON keys
    part_n: int = 0
    slices: int = 0  # of the sums, which run in parallel and are added up by a second kernel
    prefetch: bool = False  # the next tiles are loaded while these are multiplied
    warps: int = 0
    stages: int = 0

    @property
    def layout(self) -> str:
        return "+".join(filter(None, (self.windows, self.form, "split_k" if self.slices else "")))

    def knobs(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value}

    def with_sizes(self, text: str) -> Self:
        if not (found := _SIZES.search(text)) or bool(found["warps"]) != bool(self.warps):
            return self
        sizes: dict[str, Any] = {name: int(size) for name, size in found.groupdict("0").items()}
        return replace(self, **sizes, prefetch=text.endswith(" prefetch"))

    def __str__(self) -> str:
        if not self.tile_m:
            return self.layout
        words = [self.layout, f"{self.tile_m}x{self.tile_n}x{self.tile_k}"]
        if self.warps:
            words.append(f"warps={self.warps} stages={self.stages}")
        else:
            words.append(f"{'subgroup' if self.instruction else 'thread'}={self.part_m}x{self.part_n}")
        if self.instruction:
            words.append("_".join(self.instruction.lower().split("_")[-3:-1]))
        if self.slices:
            words.append(f"slices={self.slices}")
        if self.prefetch:
            words.append("prefetch")
        return " ".join(words)


def either_side(config: GpuConfig, knob: str, choices: Sequence[Any]) -> list[GpuConfig]:
    """Returns the configuration with the knob at the next of the ascending choices below, and then above, if any."""
    now = getattr(config, knob)
    below, above = [value for value in choices if value < now], [value for value in choices if value > now]
    return [replace(config, **{knob: value}) for value in below[-1:] + above[:1]]
