"""The one error that the command line reports as the user's mistake."""


class UserError(Exception):
    """Bad input. The message is one line: what was wrong, where, and what to do. The exit status is 2."""
