"""The errors with which a question ends without a verdict."""


class HeadcheckError(Exception):
    """The root of every error that headcheck raises on purpose."""


class UsageError(HeadcheckError):
    """Bad usage or input. The message names the cause and says what to do. Exit code 2."""


class HarnessError(HeadcheckError):
    """headcheck itself failed, so there is no verdict. Exit code 3."""


def one_line(error: BaseException) -> str:
    """Another library's error as one short line, with its type."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
