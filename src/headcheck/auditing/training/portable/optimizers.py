"""The check that the optimizer holds every weight that learns, and starts each step afresh."""

from typing import Any

from headcheck.auditing.training.portable.copying import copy_parts, trainable_weights
from headcheck.auditing.training.portable.results import Difference, NotRun, Verdict, relative_gap
from headcheck.auditing.training.portable.setups import Setup
from headcheck.auditing.training.portable.stepping import (
    allowed,
    batched_trainer,
    lightning_of,
    recording_optimizer,
    run_small_form,
    steps,
    training_a_copy,
)


def optimizers_in(value: Any) -> list[Any]:
    """The optimizers in any of the forms that Lightning's `configure_optimizers` returns."""
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else None
    return (
        [value] * hasattr(value, "param_groups")
        if parts is None
        else [o for part in parts for o in optimizers_in(part)]
    )


def left_out(setup: Setup) -> tuple[list[str], int]:
    """The weights that get a gradient in a real step and are in no optimizer, and how many get one."""
    reached: set[str] = set()
    with training_a_copy(setup) as folder:
        rows = setup.ragged(2)
        run: Any = (
            batched_trainer(setup, rows, 2, 1, folder)
            if setup.trainer
            else copy_parts(setup, dict(setup.run), {}, True)
        )
        weights = trainable_weights(run)
        for name, p in weights.items():
            p.register_hook(lambda gradient, name=name: reached.add(name))
        if setup.trainer:
            run.train()
            own = run.optimizer
        else:
            own = run.get("optimizer") or (lightning_of(run["model"]) and run["model"].configure_optimizers())
            if not own:
                raise NotRun("there is no `optimizer`")
            run_small_form(setup, run, rows, 2, 1, recording_optimizer(run["model"], []))
    held = {id(p) for one in optimizers_in(own) for group in one.param_groups for p in group["params"]}
    return [name for name, p in weights.items() if name in reached and id(p) not in held], len(reached)


def optimizer(setup: Setup) -> Verdict:
    """Every weight that gets a gradient is in the optimizer, and a step does not see the last one's."""
    if setup.model is not None and not any(p.requires_grad for p in setup.model.parameters()):
        return [
            Difference(
                "nothing-trains", "No weight of the model is trainable.", 1, 0, {"trainable weights": 0}
            )
        ]
    found, rows = [], setup.ragged(2)
    twice = steps(setup, rows * 2, 2).gradients if setup.trainer is None else []
    if len(twice) == 2 and (error := relative_gap(twice[1], twice[0])) > allowed(setup):
        message = f"Two steps on the same rows and weights get gradients that are {error:.1%} apart."
        return [Difference("gradient-not-cleared", message, error, allowed(setup), {"rows": rows})]
    missing, learning = left_out(setup)
    if missing:
        message = f"The optimizer lacks {len(missing)} of the {learning} tensors that get a gradient."
        found.append(Difference("not-in-optimizer", message, len(missing), 0, {"weights": missing[:8]}))
    return found or f"it holds all {learning} tensors that get a gradient"
