"""Files of compiler flags, which `@FILE` names, in the syntax of iree-compile and all of LLVM's programs.

It is not the shell's: a backslash escapes any character, also between single quotes, and `#` inside a word is text, as
in `#hal.device.target`. Beyond what iree-compile takes, a word that begins with `#` starts a comment.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import read_text

_LARGEST_BYTES = 16 << 20
_QUOTED = r"""\\.|"(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+'"""
_TOKEN = re.compile(rf"""#[^\r\n]*|(?P<word>(?:{_QUOTED}|\\\Z|[^ \t\r\n"'\\])++)|(?P<open_quote>["'])""", re.DOTALL)


def read_flags(path: Path, outer_files: tuple[Path, ...] = ()) -> list[str]:
    """Returns a file's flags, with those of the files that it names. `outer_files` are those that named it."""
    if path.resolve() in outer_files:
        raise TilegaugeError(f"the file of flags {path} names itself")
    text, words = read_text(path, _LARGEST_BYTES), []
    for token in _TOKEN.finditer(text):
        if token["open_quote"]:
            line = text.count("\n", 0, token.start()) + 1
            raise TilegaugeError(f"{path}, line {line}: a quote is never closed")
        if token["word"]:
            words.append(re.sub(_QUOTED, _unquoted, token["word"], flags=re.DOTALL))
    return expanded(filter(None, words), (*outer_files, path.resolve()))


def _unquoted(found: re.Match[str]) -> str:
    inside = found[0] if found[0].startswith("\\") else found[0][1:-1]
    return re.sub(r"\\(.)", r"\1", inside, flags=re.DOTALL)


def expanded(words: Iterable[str], outer_files: tuple[Path, ...] = ()) -> list[str]:
    """Returns the words with each `@FILE` replaced by that file's flags."""
    flags = []
    for word in words:
        flags += read_flags(Path(word[1:]), outer_files) if word.startswith("@") else [word]
    return flags


def flags_text(flags: Iterable[str]) -> str:
    """Returns the text of a file that has one of the flags on each line."""
    return "".join(re.sub(r"""[ \t\r\n"'\\]""", r"\\\g<0>", flag) + "\n" for flag in flags)
