"""The learning rate moves once for each update, and lasts as long as the run."""

import collections
import contextlib
import copy
import itertools
import math
import re
from typing import Any

from headcheck.auditing.check import Fault, Inapplicable, Outcome, check
from headcheck.auditing.checks.updates import finding, updating
from headcheck.auditing.standalone.trace import Trace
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
    "scheduler.step() is never called, or the scheduler was built on an optimizer that has been replaced.",
    "Build the scheduler on the optimizer that trains, and step it after that optimizer.",
)
SCHEDULE_AHEAD = Fault(
    "schedule-ahead",
    "scheduler.step() comes before optimizer.step(), so every update gets the rate of the next.",
    "Step the optimizer first.",
)


def horizon(trace: Trace, most: int) -> float:
    """After how many moves the rate has fallen to a thousandth of its peak; infinite if not within `most`."""
    schedule, peak = copy.deepcopy(trace.schedule), 0.0
    if schedule is None or re.search("restart|cyclic", f"{type(schedule)}{vars(schedule)}", re.I):
        return math.inf
    with contextlib.suppress(Exception):  # OneCycleLR raises past its end
        for move in range(most + 1):
            peak = max(peak, rate := float(schedule.optimizer.param_groups[0]["lr"]))
            if rate < 1e-3 * peak:
                return move
            schedule.step()
    return math.inf


@check("schedule", on=(Run, Script), faults=[SCHEDULE_PACE, SCHEDULE_LENGTH, SCHEDULE_IDLE, SCHEDULE_AHEAD])
def schedule(run: Run) -> Outcome:
    """The schedule moves once for each update, or each epoch, and neither runs out early nor is cut short."""
    trace = updating(run)
    updates, moves = trace.own_updates, max(trace.moves.values(), default=0)
    rates = [max(update.rates) for update in updates]
    shown: dict[str, Any] = {"rates": [float(f"{rate:.3g}") for rate in rates[:16]]}
    if not trace.moves and len(set(rates)) == 1:
        raise Inapplicable("the rate is constant")
    finished = run.watched is not None and not trace.stopped
    epochs = len({update.sweep for update in updates})
    gaps = collections.Counter(after.moves - one.moves for one, after in itertools.pairwise(updates))
    pace = max(gaps, key=gaps.__getitem__, default=1)
    end = horizon(trace, 2 * max(moves, len(trace.backwards)))

    def ends_at(count: int) -> bool:
        return abs(end - count) <= 1 + count / 10

    if pace > 1 and not ends_at(moves):
        message = f"The schedule moves {pace} times for each update, so the rates are not the big batch's."
        return finding(SCHEDULE_PACE, message, **shown)
    held = [update.optimizer.param_groups for update in trace.updates]
    own = any(one.optimizer.param_groups is groups for one in trace.moves for groups in held)
    if (
        run.watched
        and trace.moves
        and len(set(rates)) == 1
        and not (own and moves)
        and (finished or epochs > 2)
    ):
        what = "moves the rate of another optimizer" if moves else "never moves"
        return finding(SCHEDULE_IDLE, f"In {len(updates)} updates, the scheduler {what}.", **shown)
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
