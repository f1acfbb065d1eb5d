"""Stands in for AMX on a CPU without it. The registers are memory, and each tile instruction is plain vector code.

Loads and stores stay assembly, so they go through the very addresses and strides that the real ones are given.
"""

import re

from tilegauge.ir.types import F32, I8, I16, I32
from tilegauge.ir.writing.executable import Executable

ROWS, ROW_BYTES = 16, 64
SHAPES = bytes([1] + [0] * 15 + [64, 0] * 8 + [0] * 16 + [16] * 8 + [0] * 8)  # as Intel's manual lays them out
ASSEMBLY, ASSEMBLY_RESULT = Executable.assembly, Executable.assembly_result


def stand_in(patch, is_granted=True):
    """An instruction that would raise SIGILL, as one does outside `ldtilecfg` and `tilerelease`, traps here too."""

    def request(code, text, *registers):
        assert text == "movl $$158, %eax; movl $$0x1023, %edi; movl $$18, %esi; syscall"
        code.store(code.zeros(1, I32), state(code), 0)
        return ASSEMBLY_RESULT(code, f"movq $${0 if is_granted else -1}, %rax", *registers)

    patch.setattr(Executable, "assembly_result", request)
    patch.setattr(Executable, "assembly", instruction if is_granted else lambda code, *_: ASSEMBLY(code, "ud2"))


def state(code):
    """Holds 1 while the registers are configured."""
    return code.stack_memory("state", 1, I32)


def instruction(code, text, *operands):
    name, memory = text.split()[0], code.stack_memory("registers", 8 * ROWS * ROW_BYTES, I8)
    registers = [memory.moved(int(number) * ROWS * ROW_BYTES) for number in re.findall(r"%tmm(\d)", text)]
    if name == "ldtilecfg":
        checks = [f"cmpb $${byte}, {at}($0); jne 1f" for at, byte in enumerate(SHAPES)]
        ASSEMBLY(code, "; ".join([*checks, "jmp 2f; 1: ud2; 2:"]), *operands)
        code.store(code.constant("1", 1, I32), state(code), 0)
        return
    ASSEMBLY(code, "cmpl $$1, ($0); je 1f; ud2; 1:", state(code))
    if name == "tilerelease":
        code.store(code.zeros(1, I32), state(code), 0)
    elif name == "tilezero":
        code.fill(registers[0], ROWS * ROW_BYTES, code.zeros(ROW_BYTES, I8))
    elif name in ("tileloadd", "tilestored"):
        assert re.fullmatch(r"tileloadd \(\$0,\$1\), %tmm\d|tilestored %tmm\d, \(\$0,\$1\)", text)
        source, target = ("($0,$1)", "($2)") if name == "tileloadd" else ("($2)", "($0,$1)")
        copy = f"vmovups %zmm31, ($3); vmovups {source}, %zmm31; vmovups %zmm31, {target}; vmovups ($3), %zmm31"
        (start, stride), saved = operands, code.stack_memory("saved", ROW_BYTES, I8)
        with code.loop(0, ROWS) as row:
            ASSEMBLY(code, copy, start, row * stride, registers[0].moved(row * ROW_BYTES), saved)
    else:
        multiply(code, name, *registers)


def multiply(code, name, rhs, lhs, sums):
    """sums[m, n] += lhs[m, k, i] * rhs[k, n, i], over each member i of a group of four bytes."""
    dtype, members = {"tdpbusd": (I32, 4), "tdpbf16ps": (F32, 2)}[name]

    def widened(bytes_, member, is_signed):
        elements = code.bitcast(bytes_, I8 if members == 4 else I16)
        own = code.shuffle(elements, elements, [lane % elements.lanes for lane in range(member, 16 * members, members)])
        words = code.convert(own, I32, is_signed)
        return (
            words if members == 4 else code.bitcast(code.apply("arith.shli", words, code.constant("16", 16, I32)), F32)
        )

    with code.loop(0, ROWS) as m, code.loop(0, ROWS) as k:
        total = code.bitcast(code.load(sums, m * ROW_BYTES, ROW_BYTES), dtype)
        left, right = code.load(lhs, m * ROW_BYTES + k * 4, 4), code.load(rhs, k * ROW_BYTES, ROW_BYTES)
        for member in range(members):
            total = code.multiply_add(widened(left, member, False), widened(right, member, True), total)
        code.store(code.bitcast(total, I8), sums, m * ROW_BYTES)
