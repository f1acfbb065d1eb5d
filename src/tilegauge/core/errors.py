"""The errors that reach a user."""

import difflib
from collections.abc import Collection, Iterable


class TilegaugeError(Exception):
    """Bad usage, bad input or a broken installation. The message is short and says what to do next."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Returns "; did you mean ...?" for the end of a message, or nothing if no choice is close."""
    return "".join(f"; did you mean {match}?" for match in difflib.get_close_matches(word, list(choices), n=1))


def one_of(word: object, choices: Collection[str]) -> str:
    return f"one of {', '.join(choices)}, not {word!r}{suggestion(str(word), choices)}"
