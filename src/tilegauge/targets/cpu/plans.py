"""The choices that hold for a whole model: the compiler's flags, and the form of each op that has several."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilegauge.compiler.rewrites import Rewrite
from tilegauge.ir.matching import Match
from tilegauge.targets.cpu.config import DATA_TILING, IM2COL, O3
from tilegauge.targets.cpu.forms import FormWriter, forms
from tilegauge.targets.cpu.target import Cpu

# At O3 IREE fuses more than fits its usual limit, and then refuses to compile.
_O3 = (O3, "--iree-llvmcpu-stack-allocation-limit=131072")
_FLAGS = {
    "default": (),
    "o3": _O3,
    "data_tiling": (DATA_TILING,),
    "early_data_tiling": ("--iree-opt-experimental-early-data-tiling",),
    "ukernels": ("--iree-llvmcpu-enable-ukernels=all",),
    "im2col": (IM2COL,),
    "channels_last": (
        "--iree-preprocessing-pass-pipeline=builtin.module(iree-preprocessing-convert-conv-to-channels-last)",
    ),
    # Winograd's filters are larger than those that they are made from, and would be made anew in each call.
    "rewritten": ("--iree-opt-const-expr-max-size-increase-threshold=1073741824",),
}


@dataclass(frozen=True)
class Plan:
    options: tuple[str, ...]
    forms: tuple[str, ...] = ()  # for each site; an empty one leaves it as it is

    @property
    def flags(self) -> tuple[str, ...]:
        return tuple(flag for option in self.options for flag in _FLAGS[option])

    @property
    def takes_rules(self) -> bool:
        """Under late data tiling, a kernel's operands get their layout only as it is compiled."""
        return "data_tiling" not in self.options

    def knobs(self) -> dict[str, Any]:
        return {"options": list(self.options), "forms": list(self.forms)}

    @classmethod
    def restore(cls, knobs: Mapping[str, Any]) -> Plan:
        return cls(tuple(knobs["options"]), tuple(knobs["forms"]))

    def rewrites(self, cpu: Cpu, sites: Sequence[Match]) -> list[Rewrite]:
        return [
            Rewrite(rewrite_name(number), site, form, FormWriter(site, cpu).write(form))
            for number, (site, form) in enumerate(zip(sites, self.forms, strict=False))
            if form
        ]

    def __str__(self) -> str:
        counts = [f"{self.forms.count(form)} {form}" for form in sorted(set(self.forms)) if form]
        return "+".join(self.options) + (f" ({', '.join(counts)})" if counts else "")


DEFAULT_PLAN = Plan(("default",))


def rewrite_name(site_number: int) -> str:
    return f"rewrite_{site_number}"


def stock_plans(convolves: bool) -> list[Plan]:
    """The likeliest first, since a short budget may not reach them all."""
    sets = ["data_tiling", "early_data_tiling", "o3", "data_tiling ukernels", "o3 data_tiling"]
    if convolves:
        sets = [f"{options} im2col" for options in sets if options != "o3"]
        sets[2:2] = ["o3 channels_last", "o3 data_tiling im2col channels_last"]
        sets += ["im2col", "data_tiling"]
    return [Plan(tuple(options.split())) for options in sets]


def rewritten_plans(sites: Sequence[Match]) -> list[Plan]:
    """Between them they give each site each of its forms. The first has the likeliest throughout."""
    choices = [forms(site) for site in sites]
    return [
        Plan(("rewritten",), tuple(found[min(rank, len(found) - 1)] if found else "" for found in choices))
        for rank in range(max(map(len, choices), default=0))
    ]
