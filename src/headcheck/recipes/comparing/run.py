"""The protocol over several seeds, as the JSON report from which every other format is drawn."""

import dataclasses
import operator
import statistics
from collections import defaultdict

from headcheck.recipes.comparing.classification import compare_classifiers
from headcheck.recipes.comparing.protocol import (
    BASELINE,
    CLASSIFIERS,
    LEARNED,
    LEVELS,
    REGRESSORS,
    SUM_TOLERANCE,
    TRUTH,
    Protocol,
    Report,
    Results,
)
from headcheck.recipes.comparing.regression import compare_regressors
from headcheck.recipes.threads import torch_threads
from headcheck.support.progress import Progress

KINDS = {"classification": compare_classifiers, "regression": compare_regressors}


def _spread(values: list[float]) -> Report:
    sd = statistics.stdev(values) if len(values) > 1 else None
    return {"mean": statistics.fmean(values), "sd": sd, "values": values}


def summarise(runs: list[Results]) -> Report:
    """Each figure's mean and standard deviation over the seeds."""
    return {
        table: {
            row: {column: _spread([run[table][row][column] for run in runs]) for column in columns}
            for row, columns in rows.items()
        }
        for table, rows in runs[0].items()
    }


def faults(seed: int, run: Results) -> list[str]:
    """What would make a ranking of these heads meaningless."""
    found = []
    for table, names, column in (
        ("classification", CLASSIFIERS, "accuracy"),
        ("regression", REGRESSORS, "rmse"),
    ):
        baseline, best = run[table][BASELINE][column], run[table][TRUTH][column]
        needed = baseline + LEARNED * (best - baseline)
        better = operator.gt if column == "accuracy" else operator.lt
        found += [
            f"seed {seed}: {name} has not learned: {column} {value:.3f}, where {needed:.3f} is needed"
            for name in names
            if not better(value := run[table][name][column], needed)
        ]
    return found + [
        f"seed {seed}: {name}: a sum over the {axis} is {error:.1e} from 1"
        for name, audit in run["axes"].items()
        for axis in ("rows", "classes")
        if not (error := audit[f"{axis}_error"]) <= SUM_TOLERANCE
    ]


def compare(protocol: Protocol, progress: Progress) -> Report:
    """Train and measure every head on every seed of the protocol."""
    runs: dict[int, Results] = {}
    examples: Report = {}
    with torch_threads(1):  # the order of a sum, and so the result, would depend on the number of cores
        for index in range(protocol.seeds):
            seed = protocol.seed + index
            run = runs[seed] = defaultdict(dict)
            title = f"Training six heads, run {index + 1} of {protocol.seeds}"
            progress.stage(title, len(CLASSIFIERS + REGRESSORS) * protocol.steps)
            for kind, measure in KINDS.items():
                tables, example = measure(protocol, seed, progress)
                examples.setdefault(kind, example)
                for table, rows in tables.items():
                    run[table] |= rows
    found = [fault for seed, run in runs.items() for fault in faults(seed, run)]
    return {
        "format": "headcheck.compare",
        "version": 1,
        "passed": not found,
        "faults": found,
        "protocol": dataclasses.asdict(protocol) | {"levels": list(LEVELS)},
        "results": summarise(list(runs.values())),
        "examples": examples,
    }
