"""Failures that the user can mend, which are shown without a traceback."""


class Refusal(Exception):
    """The command cannot go on, for the reason in the message."""

    status = 1


class UsageError(Refusal):
    """The flags ask for something impossible."""

    status = 2
