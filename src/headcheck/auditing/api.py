"""Run an audit from start to end: read the settings, find the target, check it, and report."""

import logging
import time
from typing import Any

import torch

from headcheck.auditing import targets
from headcheck.auditing.data import read_data
from headcheck.auditing.findings import ModelError
from headcheck.auditing.guard import isolated
from headcheck.auditing.models import audit_model
from headcheck.auditing.options import Options
from headcheck.auditing.portable.patches import broken_patches
from headcheck.auditing.report import AuditReport, document
from headcheck.auditing.settings import Settings, read_settings
from headcheck.auditing.training import runs
from headcheck.auditing.training.portable.preserving import preserved
from headcheck.auditing.training.portable.redirecting import files_kept
from headcheck.support.errors import HarnessError, UsageError


def _check_torch(device: str | None) -> None:
    try:
        torch.zeros(1, device=device).cpu()
    except Exception as error:
        raise UsageError(f"--device {device}: not usable here ({ModelError(error)})") from None
    if broken := broken_patches():
        raise HarnessError(f"torch {torch.__version__} is not supported: {broken[0]} cannot be patched")


def run(model: Any, tokenizer: Any, options: Options, settings: Settings) -> AuditReport:
    """Audit with options and settings that are already validated."""
    started = time.monotonic()
    options.require = (*options.require, *settings.require)
    data = None if options.data is None else read_data(options.data, options.seed)
    with isolated(), preserved(model, options.loss, logging.root.handlers), files_kept():
        _check_torch(options.device)
        options.progress.stage("Loading the model")
        with runs.loading(options):
            target = targets.resolve(model)
        if runs.is_run(target.value):
            found = runs.audit_run(target, tokenizer, options)
        elif options.shrink:
            raise UsageError(f"{target.name}: --shrink is for a training run, and this is a model")
        else:
            found = audit_model(target, tokenizer, options, data)
            runs.add_adapter_checks(target, found, options)
        return AuditReport(document(found, options, settings, time.monotonic() - started))


def audit(model: Any, tokenizer: Any = None, **keywords: Any) -> AuditReport:
    """The same as `headcheck.api.audit`, which documents the keywords."""
    options = Options(**keywords)
    return run(model, tokenizer, options, read_settings(options.config))
