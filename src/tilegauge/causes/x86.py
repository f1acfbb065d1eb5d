"""Decodes x86-64, with iced-x86, which unlike capstone knows AVX-VNNI, bf16, FP16 and AMX."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import iced_x86 as iced

from tilegauge.causes.instruction import Access, Instruction, Linear, Work

# The first pattern that matches a vector instruction's mnemonic, without its `v`, says what it does.
_VECTOR_WORK: dict[str, Work] = {
    r"p?(gather|scatter)": "gather",
    r"p?maskmov|k": "mask",
    r"div|sqrt": "division",
    r"p?broadcast|movddup": "broadcast",
    r"cvt|pmov(?!m|[bwdq]2m)|pack": "conversion",
    r"p?shuf|perm|p?unpck|p?blend(?![vm])|p?ins|p?extr|p?align|mov(s[lh]dup|[lh]{1,2}p)|ps[lr]ldq|p?expand": "shuffle",
    r"mov|lddqu|zero|tile(load|store|zero)": "move",
}
_SCALAR_FLOAT = re.compile(r"(?!v?p|.*broadcast).*s([hsd])(2.*)?$|v?mov([wdq])$")
_CONSTANT_IDIOM = re.compile(r"v?(p?xor|pcmpeq)|vpternlog")  # of a register with itself: all zeros, or all ones
_SCALAR_BYTES = {"h": 2, "s": 4, "d": 8}
_READS = (iced.OpAccess.READ, iced.OpAccess.COND_READ, iced.OpAccess.READ_WRITE, iced.OpAccess.READ_COND_WRITE)
_WRITES = (iced.OpAccess.WRITE, iced.OpAccess.COND_WRITE, iced.OpAccess.READ_WRITE, iced.OpAccess.READ_COND_WRITE)
_CALLS = (iced.FlowControl.CALL, iced.FlowControl.INDIRECT_CALL)
_GOES_ON = (iced.FlowControl.NEXT, iced.FlowControl.CONDITIONAL_BRANCH, *_CALLS)
_FORMATTER = iced.Formatter(iced.FormatterSyntax.INTEL)
_FORMATTER.hex_prefix, _FORMATTER.hex_suffix, _FORMATTER.uppercase_hex = "0x", "", False
_FORMATTER.space_after_operand_separator, _FORMATTER.branch_leading_zeros = True, False
_FORMATTER.show_branch_size, _FORMATTER.rip_relative_addresses = False, True
_INFO = iced.InstructionInfoFactory()


def decode(code: bytes, address: int) -> Iterator[Instruction]:
    return map(_instruction, iced.Decoder(64, code, ip=address))


@cache
def _register(register: Any) -> tuple[str, int]:
    """Returns the name of a register's widest form, and its own size."""
    info = iced.RegisterInfo(register)
    return _FORMATTER.format_register(info.full_register), info.size


@cache
def _vector_work(mnemonic: str) -> Work:
    stem = mnemonic.removeprefix("v")
    return next((work for pattern, work in _VECTOR_WORK.items() if re.match(pattern, stem)), "arithmetic")


def _instruction(raw: iced.Instruction) -> Instruction:
    text, mnemonic = _FORMATTER.format(raw), _FORMATTER.format_mnemonic(raw).rpartition(" ")[2]
    if raw.flow_control != iced.FlowControl.NEXT:
        work: Work = "call" if raw.flow_control in _CALLS else "branch"
        target, goes_on = raw.near_branch_target or None, raw.flow_control in _GOES_ON
        return Instruction(raw.ip, text, work, target=target, falls_through=goes_on)
    info = _INFO.info(raw)
    operands = {
        at: _register(raw.op_register(at)) for at in range(raw.op_count) if raw.op_kind(at) == iced.OpKind.REGISTER
    }
    reads = tuple(name for at, (name, _) in operands.items() if info.op_access(at) in _READS)
    writes = tuple(_register(used.register)[0] for used in info.used_registers() if used.access in _WRITES)
    access = _access(raw, info) if raw.stack_pointer_increment == 0 else None
    vector_bytes = max((size for name, size in operands.values() if name.startswith(("zmm", "tmm", "k"))), default=0)
    if vector_bytes:
        work, width_bytes = _vector_work(mnemonic), vector_bytes
        if scalar := _SCALAR_FLOAT.match(mnemonic):
            width_bytes = _SCALAR_BYTES.get(scalar[1], 4)
        if work == "shuffle" and access and not access.on_stack and access.size_bytes <= 8:
            work = "gather"
        elif not access and len(set(reads)) <= 1 and _CONSTANT_IDIOM.match(mnemonic):
            work, reads = "move", ()
        return Instruction(raw.ip, text, work, width_bytes, bool(scalar), reads, writes, access)
    work = "division" if mnemonic in ("div", "idiv") else "move" if access and mnemonic.startswith("mov") else "integer"
    width_bytes = access.size_bytes if access else 4
    result, sets_flags = None if access else _result(raw, mnemonic), bool(raw.rflags_modified)
    return Instruction(
        raw.ip, text, work, width_bytes, True, reads, writes, access, result=result, sets_flags=sets_flags
    )


def _signed(number: int) -> int:
    return (number + (1 << 63)) % (1 << 64) - (1 << 63)


def _address(raw: iced.Instruction) -> Linear:
    scaled = ((raw.memory_base, 1), (raw.memory_index, raw.memory_index_scale))
    terms = tuple((_register(register)[0], scale) for register, scale in scaled if register != iced.Register.NONE)
    return Linear(terms, _signed(raw.memory_displacement))


def _access(raw: iced.Instruction, info: iced.InstructionInfo) -> Access | None:
    for used in info.used_memory():
        address = _address(raw)
        on_stack = address.terms in ((("rsp", 1),), (("rbp", 1),))  # IREE's kernels keep a frame pointer
        return Access(address, iced.MemorySizeExt.size(used.memory_size), used.access in _WRITES, on_stack)
    return None


def _result(raw: iced.Instruction, mnemonic: str) -> Linear | None:
    """Returns what an instruction on general registers computes, if that is linear."""
    if mnemonic == "lea":
        return _address(raw)
    names = [_register(raw.op_register(at))[0] for at in range(raw.op_count) if raw.op_kind(at) == iced.OpKind.REGISTER]
    number = (
        _signed(raw.immediate(raw.op_count - 1)) if names and len(names) < raw.op_count and mnemonic != "nop" else 0
    )
    first, others = [(name, 1) for name in names[:1]], [(name, 1) for name in names[1:]]
    match mnemonic:
        case "mov" | "movsxd":
            return Linear(tuple(others), number)
        case "add" | "or":  # LLVM adds by `or` where no bits overlap
            return Linear((*first, *others), number)
        case "sub" | "cmp":
            return Linear((*first, *((name, -1) for name in names[1:])), -number)
        case "test":  # of a flag, by which LLVM runs a loop twice
            return Linear(tuple(first))
        case "inc" | "dec":
            return Linear(tuple(first), 1 if mnemonic == "inc" else -1)
        case "shl" if number:
            return Linear(((names[0], 1 << number),))
        case "imul" if number:
            return Linear(((names[-1], number),))
        case "xor" if names[1:] == names[:1]:
            return Linear(())
    return None
