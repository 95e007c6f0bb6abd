"""Errors that the command line turns into one line and an exit status."""


class InputError(ValueError):
    """Wrong usage or a bad file (exit 2). The message is one line naming the file, the field and the cause."""
