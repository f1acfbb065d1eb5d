"""Decodes AArch64 with NEON and SVE, from capstone's text."""

import re
from collections.abc import Iterator
from functools import cache

import capstone

from tilegauge.causes.instruction import Access, Instruction, Linear, Work

# The first pattern that matches the mnemonic of an instruction on vector registers says what it does.
_VECTOR_WORK: dict[str, Work] = {
    r"ld1r|dup": "broadcast",
    r"ld[234]|st[234]|zip|uzp|trn|ext|tb[lx]|rev|ins|[su]mov": "shuffle",
    r"ld|st|f?mov|mvni": "move",
    r"[fsu]div|fsqrt": "division",
    r"b?fcvt|[su]cvtf|[su]?q?xtu?n|[su]?shll|[su]xtl|[su]unpk": "conversion",
}
_ACCUMULATES = re.compile(r".*(ml[as]|dot|mmla|aba|adalp|sra)|bsl|bi[ft]|tbx|movk|bf[ix]|.*(xtn|hrn|cvtn)2")
_COMPARES = re.compile(r"f?c?cm[pn]e?$|tst")
_BRANCH = re.compile(r"(b|bl|br|blr|ret|brk|udf|b\.\w+|[ct]bn?z)$")
_REGISTER = re.compile(r"\b(?:([xwvzqdshb])(\d+)(?:\.(\d*)([bhsdq]))?|sp)\b")
_NUMBER = re.compile(r"#(-?(?:0x[\da-f]+|\d+))(?![.\d])")
_BYTES = {"b": 1, "h": 2, "s": 4, "d": 8, "q": 16, "w": 4, "x": 8, "v": 16, "z": 16}


def decode(code: bytes, address: int) -> Iterator[Instruction]:
    decoder = capstone.Cs(capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM)
    for offset in range(0, len(code) - 3, 4):
        word = code[offset : offset + 4]
        unknown = (0, 4, ".inst", hex(int.from_bytes(word, "little")))
        _, _, mnemonic, operands = next(decoder.disasm_lite(word, address + offset), unknown)
        yield _instruction(address + offset, mnemonic, operands)


def _name(register: re.Match[str]) -> str:
    if not register[1]:
        return "sp"
    return f"x{register[2]}" if register[1] in "xw" else f"v{register[2]}"


def _size_bytes(register: re.Match[str]) -> int:
    if register[1] == "v" and register[4]:
        return int(register[3] or 1) * _BYTES[register[4]]
    return _BYTES.get(register[1], 8)


@cache
def _vector_work(mnemonic: str) -> Work:
    return next((work for pattern, work in _VECTOR_WORK.items() if re.match(pattern, mnemonic)), "arithmetic")


def _instruction(address: int, mnemonic: str, operands: str) -> Instruction:
    text = f"{mnemonic} {operands}".strip()
    if _BRANCH.match(mnemonic):
        return _branch(address, mnemonic, operands, text)
    data, memory = re.split(r"(?:, )?\[(?=x|sp|z)|$", operands, maxsplit=1)
    registers, is_store = list(_REGISTER.finditer(data)), mnemonic.startswith("st")
    names = tuple(map(_name, registers))
    written = 0 if is_store or _COMPARES.match(mnemonic) else len(names) if memory else 1
    sets_one_lane = bool(re.match(r"(\{.*\}|v\d+\.[bhsd])\[", data))
    reads = names if sets_one_lane or _ACCUMULATES.match(mnemonic) else names[written:]
    vectors = [register for register in registers if _name(register).startswith("v")]
    width_bytes = max(map(_size_bytes, vectors or registers), default=4)
    access, advances = _access(memory, sum(map(_size_bytes, registers)), is_store) if memory else (None, None)

    work: Work = "division" if mnemonic.endswith("div") else "move" if access else "integer"
    if vectors:
        work = _vector_work(mnemonic)
        if access and (sets_one_lane or "z" in re.sub(r"[su]xt\w|xzr", "", memory)):
            work = "gather"
        elif work == "move" and "[" in data:
            work = "shuffle"
    is_scalar = not any(register[3] or register[1] in "qz" for register in vectors)
    result = None if vectors or access else _result(mnemonic, names, operands)
    sets_flags = mnemonic in ("cmp", "cmn", "subs", "adds", "tst", "ands")
    return Instruction(
        address,
        text,
        work,
        width_bytes,
        is_scalar,
        reads,
        names[:written],
        access,
        result=result,
        sets_flags=sets_flags,
        advances=advances,
    )


def _branch(address: int, mnemonic: str, operands: str, text: str) -> Instruction:
    target = int(operands.rpartition("#")[2], 0) if "#" in operands and mnemonic not in ("brk", "udf") else None
    if mnemonic in ("bl", "blr"):
        return Instruction(address, text, "call", target=target)
    if mnemonic.startswith(("cb", "tb")) and (tested := _REGISTER.search(operands)):
        return Instruction(
            address, text, "branch", target=target, result=Linear(((_name(tested), 1),)), sets_flags=True
        )
    return Instruction(address, text, "branch", target=target, falls_through=mnemonic.startswith(("b.", "cb", "tb")))


def _shifted(operands: str) -> tuple[int, int]:
    """Returns the immediate operand or 0, and the factor by which the last operand is shifted."""
    rest, _, shift = re.sub(r"[su]xt[wx] #", "lsl #", operands).partition("lsl #")
    number, factor = _NUMBER.search(rest), 1 << int(shift or "0", 0)
    return (int(number[1], 0) if number else 0), factor


def _access(memory: str, size_bytes: int, is_store: bool) -> tuple[Access, tuple[str, int] | None]:
    """Reads what follows an operand's opening bracket. Also returns how the base register moves on, if it does."""
    inside, _, after = memory.partition("]")
    base, *indices = map(_name, _REGISTER.finditer(inside))
    offset, factor = _shifted(inside)
    address = Linear(((base, 1), *((index, factor) for index in indices)), offset)
    step = offset if after == "!" else _shifted(after)[0]
    on_stack = base in ("sp", "x29") and not indices
    return Access(address, size_bytes, is_store, on_stack), (base, step) if step else None


def _result(mnemonic: str, names: tuple[str, ...], operands: str) -> Linear | None:
    """Returns what an instruction on general registers computes, if that is linear."""
    if re.search(r"[al]sr|ror", operands):
        return None
    number, factor = _shifted(operands)
    sign = -1 if mnemonic.startswith(("sub", "cmp")) else 1
    sources = names if mnemonic in ("cmp", "cmn") else names[1:]
    match mnemonic:
        case "add" | "adds" | "sub" | "subs" | "cmp" | "cmn" | "orr" | "mov":
            terms = [(name, sign * factor if at else 1) for at, name in enumerate(sources)]
            return Linear(tuple(terms), sign * number * factor)
        case "movk":
            return Linear(((names[0], 1),), number * factor)
        case "lsl" if number:
            return Linear(((names[1], 1 << number),))
    return None
