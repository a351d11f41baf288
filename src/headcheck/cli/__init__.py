"""The command line: find the command, run it, and turn its ending into an exit code."""

import argparse
import contextlib
import importlib
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence

from headcheck import __version__

# A function of the same name adds each one's flags and its `run`. It is in `course`, unless the command has
# a module of its own. Only the command that is named is imported, so that --help stays quick.
_WITH_A_MODULE = ("audit", "finetune", "compare", "policy")
COMMANDS = {
    "check": "verify an implementation and grade its tests; by default, our own",
    "verify": "does this implementation hold every property?",
    "mutate": "which mutants do these tests kill?",
    "start": "lay out stubs, the contract and an example test",
    "diff": "compare your implementation with the reference, once you pass",
    "grade": "grade a whole class, from its download to the gradebook files",
    "bundle": "write an autograder for Gradescope, Classroom 50 or PrairieLearn",
    "audit": "does this training script, model or function have a known fault?",
    "finetune": "train a text classifier on a pretrained backbone, and predict with it",
    "compare": "train the tabular heads under one protocol, and report on them with plots",
    "policy": "fit and apply a linear head on embeddings; check a scorer in any language",
    "draft": "draft an assignment from your solution and its tests",
    "kit": "write a kit with which students check their code, without the answers",
    "assignment": "check an assignment before it is handed out",
}
EPILOG = """example:
  headcheck start work && headcheck check work

exit codes: 0 passed; 1 fell short; 2 bad usage or input; 3 headcheck failed, so there is no verdict"""


def _add_encoding(command: argparse.ArgumentParser) -> None:
    """Give a command `--encoding`, and each of its actions too if it has some."""
    text = "the code page of text files that are not Unicode, such as cp1251 (default: Windows-1252)"
    command.add_argument("--encoding", default=argparse.SUPPRESS, metavar="NAME", help=text)
    for action in command._actions:
        if isinstance(action, argparse._SubParsersAction):
            for parser in action.choices.values():
                _add_encoding(parser)


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    about = "Property-based verification and mutation testing for fine-tuning heads."
    parser = argparse.ArgumentParser("headcheck", description=about, epilog=EPILOG, formatter_class=layout)
    parser.add_argument("--version", action="version", version=f"headcheck {__version__}")
    parser.set_defaults(encoding=None)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        description = summary[0].upper() + summary[1:]
        command = commands.add_parser(name, help=summary, description=description, formatter_class=layout)
        if name in argv[:1]:
            home = name if name in _WITH_A_MODULE else "course"
            getattr(importlib.import_module(f"headcheck.cli.{home}"), name)(command)
            _add_encoding(command)
    return parser


def _complain(message: object, code: int) -> int:
    from headcheck.cli.stderr import say

    say(f"headcheck: {message}")
    return code


@contextlib.contextmanager
def _terminating_cleanly() -> Iterator[None]:
    """Make SIGTERM clean up as Ctrl-C does."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, before)
        yield


def _run(arguments: argparse.Namespace) -> int:
    from headcheck.api import need_whole_install

    try:
        return int(arguments.run(arguments))
    except ModuleNotFoundError as error:
        need_whole_install(error.name or "")
        raise


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    argv = sys.argv[1:] if argv is None else argv
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # What follows `--` is an audited script's. argparse would mix it up with the options before it.
    ours = argv[: argv.index("--")] if "audit" in argv[:1] and "--" in argv[2:] else argv
    arguments = _parser(argv).parse_args(ours)
    if len(ours) < len(argv):
        arguments.args = argv[len(ours) + 1 :]

    from headcheck.api import HarnessError, UsageError, using_encoding
    from headcheck.cli.stderr import printing_notes

    try:
        with _terminating_cleanly(), printing_notes(), using_encoding(arguments.encoding):
            code = _run(arguments)
        sys.stdout.flush()
    except UsageError as error:
        return _complain(error, 2)
    except HarnessError as error:
        return _complain(f"no verdict: {error}", 3)
    except KeyboardInterrupt:
        return _complain("interrupted", 130)
    except BrokenPipeError:  # the reader has gone, as `head` does
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if os.environ.get("HEADCHECK_DEBUG"):
            raise
        return _complain(f"no verdict: {type(error).__name__}: {error} (HEADCHECK_DEBUG=1 shows where)", 3)
    return code
