"""The errors that the command line reports in one line."""


class UserError(Exception):
    """Bad input. The message is one line: what was wrong, where, and what to do. The exit status is 2."""


class Failure(Exception):
    """Something outside failed, such as the network. The message is one line, and the exit status is 1."""
