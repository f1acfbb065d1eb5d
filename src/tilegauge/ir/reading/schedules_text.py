"""Each dispatch's pipeline and tiles, from the text of a module at `executable-configurations`.

Releases spell these attributes differently, and the bindings parse only their own. So they are read as text.
"""

import re
from dataclasses import dataclass

_ALIAS = re.compile(r"^(#\w+) = (.*)$", re.MULTILINE)
_FUNCTION = re.compile(r'^\s*func\.func (?:public |private )?@"?([^\s"(]+)', re.MULTILINE)
# As `CPUDoubleTilingExpert` before 3.12, and as `#iree_cpu.pipeline<DoubleTilingExpert>` since.
_PIPELINE = re.compile(r"pipeline = (?:#[\w.]+<|CPU|LLVMGPU|SPIRV)?(\w+)")
_OPTION = re.compile(r"[{ ](\w+)(?=[,}])")  # of a pipeline, such as `enable_loop_peeling`
_LEVEL = re.compile(r"(?:(\w+) = )?\[([\d, ]+)\]")
_OF_A_ROOT = ("distribution", "workgroup", "tile_sizes")  # for a CPU, for a GPU, and for SPIR-V


@dataclass(frozen=True)
class Schedule:
    pipeline: str
    tiles: dict[str, list[int]]  # of its root op, by level


def read_schedules(text: str) -> dict[str, Schedule]:
    """Returns the schedule of each dispatch that has a pipeline, by name."""
    aliases = dict(_ALIAS.findall(text))

    def attributes(name: str, code: str) -> list[str]:
        return [aliases.get(value.split(",")[0].split("}")[0], value) for value in re.findall(rf"{name} = (#.*)", code)]

    _, *names_and_bodies = _FUNCTION.split(text)
    schedules = {}
    for name, body in zip(names_and_bodies[::2], names_and_bodies[1::2], strict=True):
        translation = "".join(attributes("translation_info", body.partition("\n")[0]))
        if pipeline := _PIPELINE.search(translation):
            options = _OPTION.findall("".join(re.findall(r"\{[^{}=]*\}", translation)))
            roots = [config for config in attributes("lowering_config", body) if any(map(config.count, _OF_A_ROOT))]
            schedules[name] = Schedule(" with ".join([pipeline[1], *options]), _tiles(roots[0]) if roots else {})
    return schedules


def _tiles(config: str) -> dict[str, list[int]]:
    """A level without a name is known by its position."""
    levels = enumerate(_LEVEL.findall(config))
    return {name or f"level {at}": [int(size) for size in sizes.split(",")] for at, (name, sizes) in levels}
