"""Keep trainers away from trackers, the hub and the output folder."""

import contextlib
import copy
import functools
import gc
import inspect
import io
import os
import random
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from headcheck.auditing.standalone.preserving import TRACKER_PACKAGES, preserved
from headcheck.support.imports import after_import

NO_TRACKERS = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "disabled",
    "COMET_MODE": "DISABLED",
    "SWANLAB_MODE": "disabled",
    "TOKENIZERS_PARALLELISM": "false",
}
DISABLED = {"mode": "disabled"}
UPLOADS = r"(create|upload|preupload|delete|update|move|merge|duplicate|super_squash|permanently)_\w+"
TRACKING = r"(log|init|set|start|end|finish|track|save)(_\w+)?|login|watch|autolog|Experiment|Run|Task|Live"


class Stop(BaseException):
    """Ends the user's code, past any `except Exception`."""


class Trains(RuntimeError):
    """A Trainer was to train, where it is only to be built."""

    def __init__(self, trainer: Any) -> None:
        super().__init__("it calls train(): return the trainer, or audit the whole script")
        self.trainer = trainer


def seed_generators(seed: int) -> None:
    """Seed Python's, NumPy's and torch's generators."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    # With no accelerator, `torch.manual_seed` would format the whole stack, to seed one later.
    (torch if torch.accelerator.is_available() else torch.default_generator).manual_seed(seed)


@contextlib.contextmanager
def drawing_from(seed: int) -> Iterator[None]:
    """Draw from seeded generators, and leave torch's as it was."""
    with torch.random.fork_rng([]):
        seed_generators(seed)
        yield


def shared_states() -> list[dict[str, Any]]:
    """The dicts in which accelerate keeps one state for every trainer of the process."""
    module = sys.modules.get("accelerate.state")
    names = ("PartialState", "AcceleratorState", "GradientState") if module else ()
    return [getattr(module, name)._shared_state for name in names]


@contextlib.contextmanager
def hub_switches(**switches: Any) -> Iterator[None]:
    """Set switches of huggingface_hub, which reads its variables only once."""
    constants = sys.modules.get("huggingface_hub.constants")
    with mock.patch.multiple(constants, create=True, **switches) if constants else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def contained() -> Iterator[None]:
    """No hub, no tracker and no printing. Afterwards accelerate and the environment are as they were."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(preserved(*shared_states()))
        stack.enter_context(mock.patch.dict(os.environ, NO_TRACKERS, HF_HUB_OFFLINE="1"))
        stack.enter_context(hub_switches(HF_HUB_OFFLINE=True, HF_HUB_DISABLE_TELEMETRY=True))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        if logs := sys.modules.get("transformers.utils.logging"):
            stack.callback(logs.set_verbosity, logs.get_verbosity())
        deterministic = torch.are_deterministic_algorithms_enabled()
        if not gc.get_freeze_count():
            gc.freeze()  # each train() collects garbage, which takes longer than a small model's steps
            stack.callback(gc.unfreeze)
        try:
            yield
        finally:
            if deterministic != torch.are_deterministic_algorithms_enabled():
                torch.use_deterministic_algorithms(deterministic)


def intercepting(owner: Any, look: Callable[[dict[str, Any]], None]) -> Any:
    """A patch of a class's constructor: `look` sees its arguments by name first, and may change them."""
    constructor = owner.__init__

    @functools.wraps(constructor)
    def intercepted(*args: Any, **kwargs: Any) -> None:
        named = inspect.signature(constructor).bind_partial(*args).arguments
        if not isinstance(named.get("args"), tuple):  # or else it takes *args, whose names are unknown
            args, kwargs = args[:1], dict(list(named.items())[1:]) | kwargs
        look(kwargs)
        constructor(*args, **kwargs)

    return mock.patch.object(owner, "__init__", intercepted)


@contextlib.contextmanager
def quiet_trainers() -> Iterator[None]:
    """A Trainer built in here has no callbacks, tracker, repository or output folder, and cannot train."""

    def quieten(arguments: dict[str, Any]) -> None:
        settings = arguments.get("args") or sys.modules["transformers"].TrainingArguments(folder)
        arguments.update(args=copy.copy(settings), callbacks=None)
        vars(arguments["args"]).update(output_dir=folder, report_to=[], push_to_hub=False)

    def refuse(trainer: Any, *args: Any, **kwargs: Any) -> None:
        raise Trains(trainer)

    def patch(module: Any) -> None:
        stack.enter_context(intercepting(module.Trainer, quieten))
        stack.enter_context(mock.patch.object(module.Trainer, "train", refuse))
        stack.enter_context(hub_switches(HF_HUB_DISABLE_TELEMETRY=True))

    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(mock.patch.dict(os.environ, NO_TRACKERS))
        stack.callback(after_import("transformers.trainer", patch))
        yield


@contextlib.contextmanager
def nothing_sent() -> Iterator[None]:
    """Trackers hear nothing, and uploads to the hub seem to succeed."""

    def mute(owner: Any, pattern: str) -> None:
        for name, value in list(vars(owner).items()):
            if re.fullmatch(pattern, name) and callable(value):
                silent = functools.wraps(value, updated=())(lambda *a, **k: mock.MagicMock())
                stack.enter_context(mock.patch.object(owner, name, silent))

    def mute_tracker(module: Any) -> None:
        if module.__name__ == "wandb" and hasattr(module, "sdk"):  # its own way keeps wandb.config
            start = module.init
            stack.enter_context(mock.patch.object(module, "init", lambda *a, **k: start(*a, **k | DISABLED)))
            mute(module, "login")
        else:
            mute(module, TRACKING)

    def mute_hub(module: Any) -> None:
        mute(module, UPLOADS)
        mute(module.HfApi, UPLOADS)

    def mute_trainer(module: Any) -> None:
        def look(arguments: dict[str, Any]) -> None:
            if settings := arguments.get("args"):
                settings.report_to, settings.push_to_hub = [], False

        stack.enter_context(intercepting(module.Trainer, look))
        mute(module.Trainer, "push_to_hub")

    actions: dict[str, Callable[[Any], Any]] = {
        **dict.fromkeys([name for name in TRACKER_PACKAGES if "tensorboard" not in name], mute_tracker),
        "huggingface_hub.hf_api": mute_hub,
        "transformers.utils.hub": lambda module: mute(module.PushToHubMixin, "push_to_hub"),
        "transformers.trainer": mute_trainer,
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, NO_TRACKERS))
        for name, action in actions.items():
            stack.callback(after_import(name, action))
        yield


@contextlib.contextmanager
def until_it_trains() -> Iterator[None]:
    """End a file's top level, with no error, at its first optimizer step or `Trainer.train()`."""

    def stop(optimizer: Any, *rest: Any) -> None:
        optimizer.zero_grad()
        raise Stop

    with contextlib.suppress(Stop, Trains), register_optimizer_step_pre_hook(stop):
        yield
