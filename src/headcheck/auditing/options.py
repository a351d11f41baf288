"""What an audit can be asked, by keyword, by flag and in pyproject.toml. Importing this is instant."""

# ruff: noqa: RUF009 (`option` makes a field)

import ast
import fnmatch
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from headcheck.auditing.catalog import declare_from, fault_names, known_checks
from headcheck.support import schema
from headcheck.support.choices import SEEDS, Range, require_choice, require_numbers
from headcheck.support.errors import UsageError
from headcheck.support.files import read_toml
from headcheck.support.progress import Progress

KINDS = (
    *("sequence-classifier", "token-classifier", "multi-label", "regression", "question-answering"),
    *("reward", "cross-encoder", "embedding", "causal-lm", "masked-lm", "seq2seq-lm"),
)
DTYPES = ("float32", "bfloat16", "float16", "float64")
SIDES = ("right", "left", "both", "anywhere")
BATCHINGS = ("tight", "sorted")
POOLS = ("cls", "mean", "last")
IN_WORKSPACE = "HEADCHECK_WORKSPACE"  # in the process of an audit there, its private folder
TABLE = "tool.headcheck.audit"
# What the expressions of `--call` may use.
LABELS = frozenset({"labels", "starts", "ends"})
INPUTS = (
    *("ids", "mask", "pads", "lengths", "types", "texts", "decoder_ids", *sorted(LABELS)),
    *("rejected_ids", "rejected_mask", "rejected_types"),
    *("chosen", "rejected", "margin", "reference_chosen", "reference_rejected"),
)


def option(default: Any, help: str, metavar: str | None = None, **rules: Any) -> Any:
    """Declare an option. `rules` are `choices`, a `range`, `runs=True` if runs take it, and `flag=False`."""
    return field(default=default, metadata={"help": help, "metavar": metavar, **rules})


@dataclass
class AuditOptions:
    """The keywords of `headcheck.audit`, and the flags of the command."""

    model: Any = option(
        MISSING, "a training script, a hub name, a model's or an adapter's folder, or file.py:name", runs=True
    )
    tokenizer: Any = option(None, "a hub name, a folder or a tokenizer.json (default: the model's)", "NAME")
    _: KW_ONLY
    shapes: str | None = option(None, "a function's, as in 'float[B T 8], mask[B T] -> [B 8]'", "LINE")
    oracle: Any = option(None, "the same function in NumPy, or a torch one that is right", "FILE:NAME")
    causal: str | None = option(None, "no output with this axis depends on later positions", "AXIS")
    batching: str | None = option(
        None, "some row is full; or the longest also comes first", choices=BATCHINGS
    )
    pooling: bool = option(False, "the model is a plain fn(h, mask)")
    kind: str | None = option(None, f"{', '.join(KINDS)} (default: recognised)", "KIND", choices=KINDS)
    call: Iterable[str] = option(
        (), "as in 'model(x=ids, lengths=lengths)'; again, for the loss", "EXPRESSION"
    )
    revision: str | None = option(None, "the branch, tag or commit of a hub model", "NAME")
    subfolder: str | None = option(None, "where the model is inside the repository or folder", "PATH")
    device: Any = option(None, "where the model runs, such as cuda:0 (default: cpu)")
    dtype: Any = option(None, "what it computes in (default: the model's own)", choices=DTYPES)
    padding_side: str | None = option(None, "the side that decides (default: the tokenizer's)", choices=SIDES)
    trust_remote_code: bool = option(False, "run the code that comes with the model", runs=True)
    data: Any = option(None, "labelled texts, or chosen and rejected ones, as CSV or JSON Lines", "FILE")
    fresh: bool = option(False, "the head is meant to be new and untrained")
    shrink: bool = option(False, "make a training run on a small model of its architecture", runs=True)
    expect_pool: str | None = option(None, "fail unless the head reads this", choices=POOLS)
    loss: Any = option(None, "a reward model's fn(r_chosen, r_rejected)", "FILE:NAME")
    require: Iterable[str] = option((), "fail if this check is skipped or warns", "CHECK", runs=True)
    only: Iterable[str] = option((), "leave out the other checks", "CHECK", runs=True)
    waive: Any = option(None, "reasons, by the check or fault that is meant", flag=False, runs=True)
    config: Any = option(None, "where the waivers are (default: nearest pyproject.toml)", "TOML", runs=True)
    examples: int = option(16, "inputs that each search draws", "N", range=Range(int, 1, 10_000), runs=True)
    seed: int = option(0, "the seed of every random draw", "N", range=SEEDS, runs=True)
    scripts: Any = option(None, "write a script that reproduces each finding there", "DIR", runs=True)
    allow: Iterable[str] = option((), "a folder or HOST:PORT that your code may reach", "PLACE", runs=True)
    args: Iterable[str] = option((), "the script's own arguments", flag=False, runs=True)
    workspace: bool = option(True, "run the files that you name in a process apart", flag=False, runs=True)
    encoding: str | None = option(None, "that of text files that are not Unicode", flag=False, runs=True)
    progress: Progress | None = option(None, "told of each stage and step", flag=False, runs=True)

    def __post_init__(self) -> None:
        self.dtype = self.dtype and str(self.dtype).removeprefix("torch.")
        self.device = None if self.device is None else str(self.device)
        for one in fields(self):
            if "choices" in one.metadata:
                require_choice(one.name, getattr(self, one.name), one.metadata["choices"])
            if "range" in one.metadata:
                require_numbers({one.name: one.metadata["range"]}, vars(self))
        self.args = tuple(shlex.split(self.args) if isinstance(self.args, str) else map(str, self.args))
        self.allow = tuple(map(str, [self.allow] if isinstance(self.allow, str | Path) else self.allow))
        if self.args and not self.files:
            raise UsageError(f"{self.model!s:.80}: arguments after -- are for a script, or for file.py:name")
        if not isinstance(self.shapes, str | None):
            raise UsageError(f"shapes must be a line such as 'float[B 8] -> [B]', not {self.shapes!r:.80}")
        self.call = _checked_calls(self.call)
        declare_from(self.model)
        self.require, self.only = known_checks(self.require, "--require"), known_checks(self.only, "--only")
        if self.scripts and Path(self.scripts).exists() and not Path(self.scripts).is_dir():
            raise UsageError(f"{self.scripts}: --scripts needs a folder")

    @property
    def is_function(self) -> bool:
        """Whether the model is said to be a function of tensors."""
        return self.pooling or self.shapes is not None

    @property
    def is_script(self) -> bool:
        """Whether a whole Python file is to be audited."""
        return isinstance(self.model, str | Path) and str(self.model).endswith(".py")

    @property
    def files(self) -> list[Path]:
        """The Python files of the user's that the audit will run."""
        named = [str(one) for one in (self.model, self.loss, self.oracle) if isinstance(one, str | Path)]
        return [Path(found[1]) for one in named if (found := re.fullmatch(r"(.+\.py)(:[\w.]+)?", one, re.S))]

    @property
    def in_workspace(self) -> bool:
        """Whether those run in a process of their own. An object in memory cannot go there."""
        given = (self.model, self.tokenizer, self.loss, self.oracle, self.data)
        by_name = all(one is None or isinstance(one, str | Path) for one in given)
        return self.workspace and by_name and bool(self.files)

    def wants(self, check: str) -> bool:
        """Whether `--only` leaves this check in."""
        return not self.only or check in (*self.only, *self.require)


def names_in(expression: str) -> set[str]:
    """The variables that an expression reads."""
    return {node.id for node in ast.walk(ast.parse(expression, mode="eval")) if isinstance(node, ast.Name)}


def _checked_calls(stated: Iterable[str] | str | None) -> tuple[str, ...]:
    """The one or two expressions, if each calls `model` on inputs that the audit can make."""
    given = [stated] if isinstance(stated, str) else stated or ()
    found = tuple(text.strip() for text in given)
    for text in found:
        where = f"--call {text!r:.200}"
        try:
            names = names_in(text)
        except (SyntaxError, ValueError, RecursionError):
            raise UsageError(f"{where}: not a Python expression, such as 'model(ids, mask)'") from None
        if unknown := sorted(names - {"model", "torch", "Fields", *INPUTS}):
            raise UsageError(f"{where}: there is no input {unknown[0]!r}: the inputs are {', '.join(INPUTS)}")
        if "model" not in names or not names & {"ids", "texts", "chosen"}:
            raise UsageError(f"{where}: it must call `model` on ids, texts or chosen rewards")
    if len(found) > 2:
        raise UsageError("--call is given once for the outputs, and at most once more for the loss")
    return found


class Waiver(NamedTuple):
    """Leave to pass with the findings of a check, or with a fault, in the models that match a pattern."""

    reason: str
    check: str | None = None
    fault: str | None = None
    model: str = "*"

    def is_for(self, model: str) -> bool:
        """Whether the pattern matches this model's name."""
        name, pattern = (path.rstrip("/").removeprefix("./") for path in (model, self.model))
        return fnmatch.fnmatchcase(name, pattern)

    def covers(self, check: str, fault: str) -> bool:
        """Whether it waives this fault when this check finds it."""
        return self.check in (None, check) and self.fault in (None, fault)


def _waivers(given: Any) -> list[Waiver]:
    """From a list of tables, one table, or the short form `check = "reason"`."""
    if isinstance(given, list):
        return [Waiver(**entry) for entry in given]
    return [Waiver(**given)] if "reason" in given else [Waiver(why, check) for check, why in given.items()]


def all_waivers(options: AuditOptions) -> list[Waiver]:
    """Those of `waive` and of the settings, whose required checks are added to the options."""
    required, waivers = read_settings(options.config)
    options.require = (*options.require, *required)
    if not isinstance(given := options.waive or {}, Mapping) or not all(map(str, given.values())):
        raise UsageError(
            "waive must give a reason for each check or fault, as in {'gradients': 'It is meant.'}"
        )
    faults = [Waiver(why, fault=name) for name, why in given.items() if name in fault_names()]
    checks = known_checks([name for name in given if name not in fault_names()], "waive")
    return [*faults, *(Waiver(given[name], name) for name in checks), *waivers]


def read_settings(path: str | Path | None) -> tuple[tuple[str, ...], list[Waiver]]:
    """The required checks and the waivers of `path`, or of the nearest pyproject.toml."""
    nearest = (folder / "pyproject.toml" for folder in (Path.cwd(), *Path.cwd().parents))
    if not (file := Path(path) if path else next((file for file in nearest if file.is_file()), None)):
        return (), []
    table: Any = read_toml(file)
    for key in TABLE.split("."):
        table = table.get(key, {}) if isinstance(table, dict) else table
    if table == {}:
        return (), []
    schema.require(table, "audit-settings", file, TABLE)
    where, waivers = f"{file}: [{TABLE}]", _waivers(table.get("waivers", []))
    known_checks([waiver.check for waiver in waivers if waiver.check is not None], f"{where} waivers")
    if unknown := [waiver.fault for waiver in waivers if waiver.fault not in (None, *fault_names())]:
        raise UsageError(f"{where} waivers: there is no fault {unknown[0]!r}: use the name in the report")
    return known_checks(table.get("require", []), f"{where} require"), waivers
