"""Reads a GPU's assembly: NVIDIA's PTX, and AMD's ISA. An instruction's address is its number within its function."""

import re
from collections.abc import Iterator, Mapping

from tilegauge.causes.instruction import Access, Instruction, Linear, Work

MATRIX_INSTRUCTION = re.compile(r"(w|wg)?mma\.|tcgen05\.mma|v_(s?mfma|wmma)")
# The first pattern that matches a mnemonic says what it does. The rest work on indices, or wait.
_WORK: dict[str, Work] = {
    r"bra|ret|exit|trap|s_c?branch|s_endpgm|s_setpc": "branch",
    r"call|s_swappc": "call",
    r"(ld|st|ldmatrix|cp)\.|(global|buffer|flat|scratch)_|ds_(read|write|load|store)": "move",
    r"shfl|prmt|ds_(b?permute|swizzle)|v_(perm|readlane|writelane|alignbit|pack_)": "shuffle",
    r"cvt\..*f\d|v_cvt": "conversion",
    r"(div|rem|sqrt|rcp)\.(?!.*approx)|v_div_fixup": "division",
    rf"{MATRIX_INSTRUCTION.pattern}|dp[24]a|v_dot|(?!mov).*[._]b?f(16|32|64)": "arithmetic",
}
_ENDS = re.compile(r"bra|ret|exit|trap|s_branch|s_endpgm|s_setpc")
_PTX_ENTRY = re.compile(r"\.entry ([\w$]+)\(.*?^\{$(.*?)^\}$", re.DOTALL | re.MULTILINE)
_AMD_FUNCTION = re.compile(r"^([\w$]+):.*?$(.*?)^\.Lfunc_end", re.DOTALL | re.MULTILINE)
_AMD_BYTES = {"byte": 1, "short": 2, "dword": 4}


def functions(assembly: str) -> dict[str, list[Instruction]]:
    """Returns the instructions of each kernel."""
    if ".entry " in assembly:
        bodies = {name: re.sub(r"//.*", "", body) for name, body in _PTX_ENTRY.findall(assembly)}
        statements = {name: re.split(r";|(?<=:)\n|^\s*[{}]\s*$", body, flags=re.M) for name, body in bodies.items()}
    else:
        statements = {name: re.sub(r";.*", "", body).split("\n") for name, body in _AMD_FUNCTION.findall(assembly)}
    return {name: list(_instructions(own)) for name, own in statements.items()}


def _instructions(statements: list[str]) -> Iterator[Instruction]:
    labels: dict[str, int] = {}
    texts: list[str] = []
    for text in (" ".join(statement.split()) for statement in statements):
        if text.endswith(":"):
            labels[text.removesuffix(":")] = len(texts)
        elif text and not text.startswith("."):
            texts.append(text)
    return (_instruction(number, text, labels) for number, text in enumerate(texts))


def _instruction(number: int, text: str, labels: Mapping[str, int]) -> Instruction:
    is_conditional = text.startswith("@")
    mnemonic = text.split()[is_conditional]
    work: Work = next((work for pattern, work in _WORK.items() if re.match(pattern, mnemonic)), "integer")
    if work == "branch":
        goes_on = is_conditional or not _ENDS.match(mnemonic)
        return Instruction(number, text, work, target=labels.get(text.split()[-1]), falls_through=goes_on)
    on_stack = bool(re.search(r"\.local|scratch_", mnemonic))
    if on_stack or re.match(r"(ld|st)\.global|(global|buffer|flat)_(load|store)", mnemonic):
        access = Access(Linear(()), _access_bytes(mnemonic), mnemonic.startswith("st") or "store" in mnemonic, on_stack)
        return Instruction(number, text, work, access.size_bytes, access=access)
    return Instruction(number, text, work)


def _access_bytes(mnemonic: str) -> int:
    count = re.search(r"(?:\.v|dwordx)(\d)", mnemonic)
    bits = re.search(r"[._][busfi](\d+)$", mnemonic)
    each = int(bits[1]) // 8 if bits else next((size for word, size in _AMD_BYTES.items() if word in mnemonic), 2)
    return each * (int(count[1]) if count else 1)
