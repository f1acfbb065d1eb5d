"""A dispatch whose code is the PTX of a Triton kernel. Its text has marks where the compiled kernel will go."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from string import Template

from tilegauge.core.digest import digest
from tilegauge.ir.marks import OPEN_COUNT
from tilegauge.ir.sizes import Size, Symbol, is_open

KERNEL_FUNCTION = "tilegauge_kernel"  # its name in the Python source, and so in the PTX
WARP_THREADS = 32
MOST_ELEMENTS = 2**31  # that the 32-bit offsets of a kernel with fixed sizes reach
HALF_SIZE = 2**30  # IREE passes 32 bits at a time, so an open size goes as its quotient by this, and the remainder
ALIGNMENT = 16  # in bytes, that wide loads and stores need
MOST_BINDINGS = 16  # that IREE's CUDA driver loads
_OLDEST_PTX = 80  # that every driver since CUDA 12.0 loads
_PTX_VERSIONS = {100: 86, 101: 86, 103: 88, 110: 90, 120: 87, 121: 88}  # for a later card, Triton chooses
# That driver launches an empty grid, and fails, unless all three of its sizes are 0.
_TEXT = Template("""\
$source
hal.executable.source private @$name <objects = <{
  #hal.executable.target<"cuda", "cuda-nvptx-fb"> = [#hal.executable.object<{path = "$name.ptx", data = "$ptx"}>]
}>> {
  hal.executable.export public @$name ordinal(0)
      layout(#hal.pipeline.layout<constants = $constants, bindings = [$bindings]>)
      count(%device: !hal.device, %programs: index) -> (index, index, index) {
    %one = arith.constant 1 : index
    %any = arith.minui %programs, %one : index
    hal.return %programs, %any, %any : index, index, index
  } <workgroup_size = [$threads : index, 1 : index, 1 : index], workgroup_local_memory = $shared> attributes {$facts}
}
""")
_READ, _WRITTEN = "#hal.pipeline.binding<storage_buffer, ReadOnly>", "#hal.pipeline.binding<storage_buffer>"


@dataclass(frozen=True)
class TritonKernel:
    """A kernel that takes a pointer to each operand, one to its result, and then the two halves of each open size."""

    source: str  # Python
    pointers: tuple[str, ...]  # Triton's name for the type of each
    symbols: tuple[Symbol, ...]
    capability: int  # of the card, such as 90
    warps: int
    stages: int
    most_shared_bytes: int  # that the card gives a workgroup
    misaligned: tuple[int, ...] = ()  # the pointers that may not be a multiple of `ALIGNMENT`
    name: str = ""  # of its dispatch

    @property
    def options(self) -> dict[str, object]:
        """For Triton. The driver assembles the PTX, so that has the oldest version that knows the card."""
        return {
            "capability": self.capability,
            "ptx_version": _PTX_VERSIONS.get(self.capability, _OLDEST_PTX if self.capability < 100 else None),
            "warps": self.warps,
            "stages": self.stages,
            "alignments": [(at, ALIGNMENT) for at in range(len(self.pointers)) if at not in self.misaligned],
        }

    @property
    def identity(self) -> str:
        """A hash of all that its PTX depends on, but for Triton's release."""
        return digest(self.source, self.pointers, self.options)

    @property
    def _marks(self) -> tuple[str, str]:
        return f"<ptx of {self.name} {self.identity}>", f"<shared bytes of {self.identity}>"

    def text(self, facts: Mapping[str, Size]) -> str:
        """Returns the kernel's executable, under a comment that holds its source."""
        options = f"# Compiled by Triton for sm_{self.capability}, with {self.warps} warps and {self.stages} stages."
        return _TEXT.substitute(
            source=textwrap.indent(f"{options}\n{self.source}".rstrip(), "// "),
            name=self.name,
            ptx=self._marks[0],
            shared=self._marks[1],
            constants=2 * len(self.symbols),
            bindings=", ".join([*[_READ] * (len(self.pointers) - 1), _WRITTEN]),
            threads=WARP_THREADS * self.warps,
            facts=", ".join(f"{key} = {OPEN_COUNT if is_open(value) else value} : i64" for key, value in facts.items()),
        )

    def filled_in(self, text: str, ptx: str, shared_bytes: int) -> str:
        """Returns MLIR in which the compiled kernel has taken the place of its marks."""
        escaped = ptx.replace(KERNEL_FUNCTION, self.name).translate({ord(c): f"\\{ord(c):02X}" for c in '\\"\n'})
        return text.replace(self._marks[0], escaped).replace(self._marks[1], str(shared_bytes))
