"""Audit a real model for known faults."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headcheck.auditing.catalog import CHECKS
from headcheck.auditing.options import DTYPES, EXAMPLES, KINDS, MAX_EXAMPLES, POOLS, SIDES, Options
from headcheck.support.errors import UsageError
from headcheck.support.progress import Progress

if TYPE_CHECKING:
    from headcheck.auditing.view import AuditReport

__all__ = ["CHECKS", "DTYPES", "EXAMPLES", "KINDS", "MAX_EXAMPLES", "POOLS", "SIDES", "audit"]


def audit(
    model: Any,
    tokenizer: Any = None,
    *,
    pooling: bool = False,
    kind: str | None = None,
    call: Iterable[str] = (),
    revision: str | None = None,
    subfolder: str | None = None,
    device: Any = None,
    dtype: Any = None,
    padding_side: str | None = None,
    expect_pool: str | None = None,
    loss: Any = None,
    data: str | Path | list[dict[str, Any]] | None = None,
    fresh: bool = False,
    shrink: bool = False,
    trust_remote_code: bool = False,
    require: Iterable[str] = (),
    only: Iterable[str] = (),
    config: str | Path | None = None,
    seed: int = 0,
    examples: int = EXAMPLES,
    scripts: str | Path | None = None,
    encoding: str | None = None,
    progress: Progress | None = None,
) -> "AuditReport":
    """Look for known faults in a model or a training run, and leave it exactly as it was.

    The report is true if the audit passed, so `assert audit(model, tokenizer)` is a test.

    Args:
        model: A module, a function, a hub name, a folder, or "file.py:name". For a training run: a
            Trainer, a dict of a loop's parts, or a function that builds either.
        tokenizer: A tokenizer or its name. By default, the model's own.
        pooling: `model` is a plain `fn(h, mask)`.
        kind: One of `KINDS`. By default it is recognised.
        call: How the model is called, as in "model(x=ids, lengths=lengths)"; in a list, then how its loss
            is. By default that is inferred.
        revision: The branch, tag or commit of a hub model.
        subfolder: The folder inside the repository or folder that holds the model.
        device: Where the model runs, such as "cuda:0".
        dtype: One of `DTYPES`, or the torch dtype. By default, the model's own.
        padding_side: The side of padding that decides. By default, the tokenizer's.
        expect_pool: One of `POOLS`: fail unless the head reads this.
        loss: A reward model's `fn(r_chosen, r_rejected)`, or its "file.py:name".
        data: Labelled texts, or chosen and rejected ones: a file or a list of rows.
        fresh: The head is meant to be new and untrained.
        shrink: Make a training run on a small model of the same architecture.
        trust_remote_code: Run the code that comes with a checkpoint.
        require: Checks that fail the audit if they warn or are skipped.
        only: Leave out the other checks.
        config: The TOML file with the waivers. By default, the nearest pyproject.toml.
        seed: The seed of every random draw.
        examples: How many inputs each search draws.
        scripts: A folder for the scripts that reproduce the findings.
        encoding: The encoding of text files that are not Unicode.
        progress: Told of each stage and step.

    Raises:
        UsageError: The model cannot be loaded or called, or it is in doubt how to call it.
    """
    from headcheck.auditing.settings import read_settings
    from headcheck.support.decoding import using_encoding

    options = Options(
        pooling=pooling,
        kind=kind,
        call=call,
        revision=revision,
        subfolder=subfolder,
        device=device,
        dtype=dtype,
        padding_side=padding_side,
        expect_pool=expect_pool,
        loss=loss,
        data=data,
        fresh=fresh,
        shrink=shrink,
        trust_remote_code=trust_remote_code,
        require=require,
        only=only,
        config=config,
        seed=seed,
        examples=examples,
        progress=progress or Progress(),
    )
    if scripts and Path(scripts).exists() and not Path(scripts).is_dir():
        raise UsageError(f"{scripts}: --scripts needs a folder")
    with using_encoding(encoding):
        settings = read_settings(config)  # refuse what can be refused before torch is imported
        from headcheck.auditing.api import run

        report = run(model, tokenizer, options, settings)
    if scripts:
        report.write_scripts(scripts)
    return report
