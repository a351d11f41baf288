"""The two ways in which a command ends without a verdict."""


class UsageError(Exception):
    """Bad usage or input. The message names the cause and says what to do. Exit code 2."""


class HarnessError(Exception):
    """headcheck itself failed, so there is no verdict. Exit code 3."""
