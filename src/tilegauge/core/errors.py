"""The errors that reach a user."""

import difflib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager


class TilegaugeError(Exception):
    """Bad usage, bad input or a broken installation. The message is short and says what to do next."""


class ListingError(TilegaugeError):
    """An error with several causes, each of which gets a line."""

    def __init__(self, heading: str, causes: Sequence[str]) -> None:
        super().__init__(heading, causes)
        self.heading, self.causes = heading, causes

    def __str__(self) -> str:
        return "\n- ".join([self.heading, *self.causes])


@contextmanager
def explained(failure: str, hint: str = "") -> Iterator[None]:
    """Turns an OSError into a TilegaugeError that starts with `failure`. A closed pipe is no error of the user's."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise TilegaugeError(f"{failure}: {error.strerror or error}{hint and f'; {hint}'}") from error


@contextmanager
def at_line(file: object, line: int) -> Iterator[None]:
    """Turns a ValueError or a TilegaugeError into a TilegaugeError that starts with this place in a file."""
    try:
        yield
    except (ValueError, TilegaugeError) as error:
        raise TilegaugeError(f"{file}, line {line}: {error}") from error


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Returns "; did you mean ...?" for the end of a message, or nothing if no choice is close."""
    return "".join(f"; did you mean {match}?" for match in difflib.get_close_matches(word, list(choices), n=1))


def one_of(word: object, choices: Collection[str]) -> str:
    return f"one of {', '.join(choices)}, not {word!r}{suggestion(str(word), choices)}"


class TilegaugeWarning(UserWarning):
    """Some input was left out or changed, and the run goes on."""
