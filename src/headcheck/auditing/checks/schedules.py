"""The learning rate moves once for each update, and lasts as long as the run."""

import collections
import contextlib
import copy
import inspect
import itertools
import math
import re
from typing import Any

from headcheck.auditing.check import Fault, Inapplicable, Outcome, check
from headcheck.auditing.checks.updates import finding, updating
from headcheck.auditing.standalone.preserving import is_users, package_of
from headcheck.auditing.standalone.watching.trace import Trace, numbers_in
from headcheck.auditing.subjects.run import Run
from headcheck.auditing.subjects.scripts import Script

SCHEDULE_PACE = Fault(
    "schedule-pace",
    "scheduler.step() stands outside the test for the end of a window, or is called in two places.",
    "Call it once, right after the optimizer's step.",
)
SCHEDULE_LENGTH = Fault(
    "schedule-length",
    "The schedule's length is counted in one unit and it is stepped in another: batches, updates or epochs.",
    "Count epochs * ceil(batches / accumulation) updates, and step it after each.",
)
SCHEDULE_IDLE = Fault(
    "schedule-idle",
    "scheduler.step() is never called, or the scheduler or its optimizer has been replaced.",
    "Build the scheduler once, on the optimizer that trains, and step it after that optimizer.",
)
SCHEDULE_AHEAD = Fault(
    "schedule-ahead",
    "scheduler.step() comes before optimizer.step(), so every update gets the rate of the next.",
    "Step the optimizer first.",
)


def planned_rates(trace: Trace, moves: int) -> list[float]:
    """The rate of the first scheduler to move: at its start, and after each of so many moves."""
    schedule, rates = copy.deepcopy(trace.schedule), list[float]()
    with contextlib.suppress(Exception):  # OneCycleLR raises past its end
        while schedule is not None and len(rates) <= moves:
            rates.append(float(schedule.optimizer.param_groups[0]["lr"]))
            schedule.step()
    return rates


def horizon(trace: Trace, most: int) -> float:
    """After how many moves the rate has fallen to a thousandth of its peak; infinite if not within `most`."""
    if re.search("restart|cyclic", f"{type(trace.schedule)}{getattr(trace.schedule, '__dict__', '')}", re.I):
        return math.inf
    rates = planned_rates(trace, most)
    peaks = itertools.accumulate(rates, max)
    return next((move for move, peak in enumerate(peaks) if rates[move] < 1e-3 * peak), math.inf)


def own_schedules(trace: Trace) -> dict[str, Any]:
    """By name, the script's objects that hold its optimizer, and have code of their own to set a rate."""
    found, optimizer = {}, trace.updates[0].optimizer
    for name, value in trace.variables.items():
        code = [one.__code__ for one in vars(type(value)).values() if inspect.isfunction(one)]
        sets_rate = any("lr" in one.co_consts and "param_groups" in one.co_names for one in code)
        is_wrapper = sets_rate and name != "self" and callable(getattr(value, "step", None))
        if is_wrapper and any(part is optimizer for part in getattr(value, "__dict__", {}).values()):
            found[name] = value
    return found


def why_idle(trace: Trace) -> str:
    """Why a rate that stays the same was meant to move, if it was."""
    moves, groups = sum(trace.moves.values()), [update.optimizer.param_groups for update in trace.updates]
    for name, value in own_schedules(trace).items():
        if numbers_in(value) == trace.counters.get(name) and is_users(package_of(value)):
            return f"`{name}` holds the optimizer and a rule for its rate, and is never stepped"
    if trace.moves and not moves:
        return "the scheduler never moves"
    moving = [one for one in trace.moves if trace.moves[one]]
    if moving and not any(one.optimizer.param_groups is held for one in moving for held in groups):
        return "the scheduler moves the rate of another optimizer"
    if len(moving) < 2 or len(trace.own_updates) < len(trace.updates):
        return ""
    whole, first = (set(planned_rates(trace, count - 1)) for count in (moves, trace.moves[moving[0]]))
    if len(whole) > len(first) == 1:
        return "the scheduler is built anew before it has changed the rate, and starts over"
    return ""


@check("schedule", on=(Run, Script), faults=[SCHEDULE_PACE, SCHEDULE_LENGTH, SCHEDULE_IDLE, SCHEDULE_AHEAD])
def schedule(run: Run) -> Outcome:
    """The schedule moves once for each update, or each epoch, and neither runs out early nor is cut short."""
    trace = updating(run)
    updates, moves = trace.own_updates, max(trace.moves.values(), default=0)
    rates = [max(update.rates) for update in updates]
    shown: dict[str, Any] = {"rates": [float(f"{rate:.3g}") for rate in rates[:16]]}
    finished = run.watched is not None and not trace.stopped
    epochs = len({update.sweep for update in updates})
    if len(set(rates)) == 1 and run.watched and (finished or epochs > 2) and (why := why_idle(trace)):
        return finding(SCHEDULE_IDLE, f"In {len(updates)} updates the rate stays the same: {why}.", **shown)
    if not trace.moves and len(set(rates)) == 1:
        raise Inapplicable("the rate is constant")
    if getattr(trace.schedule, "gamma", None) == 0:
        message = "With gamma=0, the schedule's first decay ends all learning."
        return finding(SCHEDULE_LENGTH, message, **shown)
    gaps = collections.Counter(after.moves - one.moves for one, after in itertools.pairwise(updates))
    pace = max(gaps, key=gaps.__getitem__, default=1)
    end = horizon(trace, 2 * max(moves, len(trace.backwards)))

    def ends_at(count: int) -> bool:
        return abs(end - count) <= 1 + count / 10

    if pace > 1 and not ends_at(moves):
        message = f"The schedule moves {pace} times for each update, so the rates are not the big batch's."
        return finding(SCHEDULE_PACE, message, **shown)
    if (zeros := sum(rate <= 1e-9 * max(rates) for rate in rates[1:-1])) > 1:
        return finding(SCHEDULE_LENGTH, f"{zeros} of {len(rates)} updates have a rate of zero.", **shown)
    if pace and len(updates) > 2 * max(epochs, 1) and end <= moves / 2:
        message = f"The rate has run down after {end} moves, and the run makes at least {moves}."
        return finding(SCHEDULE_LENGTH, message, **shown)
    if finished and moves and end >= 1.8 * moves and (ends_at(len(trace.backwards)) or ends_at(len(updates))):
        message = f"The schedule is {end} moves long, and the whole run makes {moves}."
        return finding(SCHEDULE_LENGTH, message, **shown)
    if pace == 1 and updates[0].moves == 1 and all(one.telling for one in trace.backwards):
        return finding(SCHEDULE_AHEAD, "The schedule moves before the first update.", False, **shown)
    if not finished and run.trainer is None:
        run.result.unchecked.append("That the schedule ends with the run: the run's end was not seen.")
    if not moves:
        return "set by hand" if len(set(rates)) > 1 else "it has not moved yet"
    return f"{moves} moves in {len(updates)} updates"
