"""The exception and the warning whose messages are written for users."""


class InputError(ValueError):
    """Invalid data, an unreadable file or an invalid option. The message names the cause.

    Errors, warnings and notes write an option in Python syntax, between backticks: `max_error` or
    `decimal='comma'`. The command line prints the option's flag instead.
    """


class OutlierWarning(UserWarning):
    """The target has values far from all its others."""
