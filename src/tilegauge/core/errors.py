"""The errors that reach a user."""


class TilegaugeError(Exception):
    """Bad usage, bad input or a broken installation. The message is short and says what to do next."""
