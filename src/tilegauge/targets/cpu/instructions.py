"""The instructions that multiply narrow numbers, and add several products to each lane of sums at once.

Only `vpmaddubsw` can saturate, and it needs `SplitPanels`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from tilegauge.ir.types import BF16, I8, I16, U8, DType
from tilegauge.ir.writing.executable import Executable, Vector
from tilegauge.targets.cpu.target import Cpu


@dataclass(frozen=True)
class DotInstruction:
    """Adds `group` products to each sum. `write` takes the LHS, the RHS and the sums."""

    name: str
    lhs: DType
    rhs: DType
    group: int
    write: Callable[[Executable, Vector, Vector, Vector], Vector]
    rows: int = 1  # with 2, a vector of sums is a square: two columns of one row, then the same of the next
    spare_registers: int = 0
    cost: float = 1.0  # of one step on one vector of sums, in floating-point multiply-adds


def _accumulating(intrinsic: str, code: Executable, lhs: Vector, rhs: Vector, sums: Vector) -> Vector:
    if sums.dtype.is_float:
        lhs, rhs = code.bitcast(lhs, BF16), code.bitcast(rhs, BF16)
    return code.intrinsic(intrinsic, sums, sums, lhs, rhs)


def _then_adding(intrinsic: str, code: Executable, lhs: Vector, rhs: Vector, sums: Vector) -> Vector:
    return code.apply("arith.addi", code.intrinsic(intrinsic, sums, lhs, rhs), sums)


def _in_pairs(intrinsics: tuple[str, str], code: Executable, lhs: Vector, rhs: Vector, sums: Vector) -> Vector:
    ones = code.constant("1", 2 * sums.lanes, I16)
    return _then_adding(intrinsics[1], code, code.intrinsic(intrinsics[0], ones, lhs, rhs), ones, sums)


def _widening(code: Executable, lhs: Vector, rhs: Vector, sums: Vector) -> Vector:
    return code.multiply_add(code.convert(lhs, sums.dtype), code.convert(rhs, sums.dtype), sums)


_PORTABLE = DotInstruction("portable", I16, I16, 1, _widening, spare_registers=1)
# The feature that each needs, by the size of a vector in bytes.
_VPMADDWD = {64: ("avx512bw", "avx512.pmaddw.d.512"), 32: ("avx2", "avx2.pmadd.wd"), 16: ("sse2", "sse2.pmadd.wd")}

_VPMADDUBSW = {
    64: ("avx512bw", "avx512.pmaddubs.w.512"),
    32: ("avx2", "avx2.pmadd.ub.sw"),
    16: ("ssse3", "ssse3.pmadd.ub.sw.128"),
}


def byte_instruction(cpu: Cpu, is_signed: bool) -> DotInstruction:
    """Returns the CPU's best instruction for bytes. `is_signed` is said of the LHS."""
    has, size = cpu.features, cpu.vector_bytes
    if cpu.triple.startswith("x86") and size in _VPMADDWD:
        if "avx512vnni" in has or ("avxvnni" in has and size <= 32):
            return DotInstruction("vpdpbusd", U8, I8, 4, partial(_accumulating, f"x86.avx512.vpdpbusd.{8 * size}"))
        if _VPMADDWD[size][0] in has:
            write = partial(_then_adding, f"x86.{_VPMADDWD[size][1]}")
            return DotInstruction("vpmaddwd", I16, I16, 2, write, spare_registers=1, cost=1.35)
    if cpu.is_neon and "i8mm" in has:
        name, lhs = ("smmla", I8) if is_signed else ("usmmla", U8)
        return DotInstruction(name, lhs, I8, 8, partial(_accumulating, f"aarch64.neon.{name}"), rows=2)
    if cpu.is_neon and "dotprod" in has:
        return DotInstruction("sdot", I8, I8, 4, partial(_accumulating, "aarch64.neon.sdot"))
    return _PORTABLE


def word_instruction(cpu: Cpu) -> DotInstruction | None:
    """Returns the instruction for integers of 16 bits, if the CPU has one that adds two products at once."""
    instruction = byte_instruction(cpu, is_signed=False)
    if instruction.name == "vpdpbusd":
        intrinsic = f"x86.avx512.vpdpwssd.{8 * cpu.vector_bytes}"
        return DotInstruction("vpdpwssd", I16, I16, 2, partial(_accumulating, intrinsic))
    return instruction if instruction.name == "vpmaddwd" else None


def pair_intrinsics(cpu: Cpu) -> tuple[str, str]:
    """Returns LLVM's names for `vpmaddubsw` and `vpmaddwd`."""
    return f"x86.{_VPMADDUBSW[cpu.vector_bytes][1]}", f"x86.{_VPMADDWD[cpu.vector_bytes][1]}"


def saturating_instruction(cpu: Cpu) -> DotInstruction | None:
    """Returns `vpmaddubsw`, on a CPU where that beats the best exact instruction."""
    if (
        byte_instruction(cpu, is_signed=False).name != "vpmaddwd"
        or _VPMADDUBSW[cpu.vector_bytes][0] not in cpu.features
    ):
        return None
    write = partial(_in_pairs, pair_intrinsics(cpu))
    return DotInstruction("vpmaddubsw", U8, I8, 4, write, spare_registers=2, cost=2.1)


def code_instruction(cpu: Cpu, bits: int) -> DotInstruction | None:
    """Returns the best one whose LHS takes codes of so many bits, and whose groups fill 32 bits."""
    # Pairs of products with codes of under eight bits never saturate.
    instruction = saturating_instruction(cpu) if bits < 8 else None
    instruction = instruction or byte_instruction(replace(cpu, features=cpu.features - {"i8mm"}), is_signed=False)
    return None if instruction is _PORTABLE else instruction


def byte_speed(cpu: Cpu) -> float:
    """Returns how many products of bytes the CPU can add up in the time of one in f32."""
    instruction = saturating_instruction(cpu) or byte_instruction(cpu, is_signed=False)
    return instruction.group / instruction.cost


def bf16_instruction(cpu: Cpu) -> DotInstruction | None:
    if not cpu.multiplies_bf16:
        return None
    if cpu.is_neon:
        return DotInstruction("bfmmla", BF16, BF16, 4, partial(_accumulating, "aarch64.neon.bfmmla"), rows=2, cost=1.5)
    intrinsic = f"x86.avx512bf16.dpbf16ps.{8 * cpu.vector_bytes}"
    is_intels = "amx-tile" in cpu.features or cpu.name == "cooperlake"  # there it loses to two multiply-adds
    return DotInstruction("vdpbf16ps", BF16, BF16, 2, partial(_accumulating, intrinsic), cost=2.2 if is_intels else 1.0)
