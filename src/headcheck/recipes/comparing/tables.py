"""The report's words and tables, which the terminal and the page both show."""

from typing import NamedTuple

from headcheck.recipes.comparing.protocol import COPIES, OUTLIER, SUM_TOLERANCE, THIRDS, Report

Column = tuple[str, str, str]  # key, heading, number format
RMSE, PINBALL = ("rmse", "RMSE", ".3f"), ("pinball", "pinball", ".3f")
COVERAGE, WIDTH = ("coverage", "coverage", ".3f"), ("width", "width", ".2f")


class TableSpec(NamedTuple):
    """The title, note and columns of one table."""

    title: str
    note: str
    columns: list[Column]
    source: str = ""  # its key in `results`, if that is not its own


TABLES = {
    "classification": TableSpec(
        "Classification",
        "The baseline predicts the context's class frequencies. The true rule knows each task's clusters, "
        "so no head can expect to beat it, and its ECE is sampling noise alone.",
        [("accuracy", "accuracy", ".3f"), ("nll", "NLL", ".3f"), ("ece", "ECE", ".3f")],
    ),
    "temperature": TableSpec(
        "With a fitted temperature",
        "It is fitted on the calibration tasks, and scored on the test tasks.",
        [("temperature", "temperature", ".2f"), ("scaled_nll", "NLL", ".3f"), ("scaled_ece", "ECE", ".3f")],
        "classification",
    ),
    "regression": TableSpec(
        "Regression",
        "Units are standard deviations of the context's targets, and intervals aim at 90%. The baseline is a "
        "Gaussian with the context's mean and deviation. The scalar head has no interval of its own: it is "
        "lent a Gaussian of one width, fitted on the calibration tasks.",
        [RMSE, COVERAGE, WIDTH, ("crossing", "crossing rate", ".4f")],
    ),
    "distribution": TableSpec(
        "The whole distribution",
        "Lower is better. Every head is scored at the same levels and on the same buckets, whatever loss "
        "trained it. The quantile head gives no masses, so it has no NLL.",
        [PINBALL, ("nll", "bucket NLL", ".3f")],
        "regression",
    ),
    "buckets": TableSpec(
        "Buckets",
        "Training and testing share the borders. A target out of range counts for the end bucket.",
        [
            ("count", "buckets", ",.0f"),
            ("low", "from", "g"),
            ("high", "to", "g"),
            ("bucket_width", "width", ".4g"),
            ("out_of_range", "share out of range", ".4f"),
        ],
    ),
    "cost": TableSpec(
        "Cost",
        "Times are CPU time on one thread, encoder included. They alone differ between runs of one seed.",
        [
            ("head_parameters", "head weights", ",.0f"),
            ("encoder_parameters", "encoder weights", ",.0f"),
            ("train_seconds", "training, s", ".1f"),
            ("predict_ms", "1,000 queries, ms", ".1f"),
        ],
    ),
    "axes": TableSpec(
        "Axis audit",
        "Read weights sum to 1 over context rows, and probabilities over classes. These are different axes, "
        f"so each is checked. The error is the worst of any test query; the limit is {SUM_TOLERANCE:g}.",
        [
            ("rows", "context rows", ".0f"),
            ("rows_error", "error of their sum", ".0e"),
            ("classes", "classes", ".0f"),
            ("classes_error", "error of their sum", ".0e"),
        ],
    ),
    "duplication": TableSpec(
        "Context duplication",
        "The context row nearest to a query is repeated, and the encoder is run again. The mass is the read "
        "weight on all its copies, and P the probability of its class. This describes the heads: it shows "
        "neither a bias nor a cause.",
        [
            *((f"mass_{copies}", f"mass, ×{copies}", ".3f") for copies in COPIES),
            *((f"prob_{copies}", f"P, ×{copies}", ".3f") for copies in COPIES),
            ("changed", f"guesses changed, ×{COPIES[-1]}", ".3f"),
        ],
    ),
    "noise": TableSpec(
        "Intervals on heteroscedastic data",
        "The noise grows 16-fold from left to right, in every task. Columns are thirds of the range of x. "
        "A good interval covers 0.9 in each. It is a prediction, and cannot tell noise from ignorance.",
        [
            (f"{key}_{third}", f"{heading}, {third} noise", form)
            for key, heading, form in (COVERAGE, WIDTH)
            for third in THIRDS
        ],
    ),
    "outlier": TableSpec(
        "An outlier in the context",
        f"One context target is raised by {OUTLIER} standard deviations, which no training task had. The "
        "units are still the clean context's, so these compare with the regression table.",
        [RMSE, COVERAGE, WIDTH, PINBALL],
    ),
}
READ_WEIGHTS = (
    "Read weights are no causal explanation. They show how a head mixed the labels, but every hidden state "
    "has already read the whole context, so a row with little weight can still decide a prediction."
)


def cell(figure: Report | None, form: str) -> str:
    """A figure as text, with its spread over seeds."""
    if figure is None:
        return "-"
    return format(figure["mean"], form) + (f" ± {figure['sd']:{form}}" if figure["sd"] else "")


def rows(report: Report, name: str) -> list[list[str]]:
    """A table's rows, each led by a head's name. A head with none of the table's figures is left out."""
    table = TABLES[name]
    return [
        [head, *(cell(figures.get(key), form) for key, _, form in table.columns)]
        for head, figures in report["results"][table.source or name].items()
        if any(key in figures for key, _, _ in table.columns)
    ]


def summary(report: Report) -> str:
    """The protocol in a few sentences."""
    p = report["protocol"]
    seeds = f"Mean ± standard deviation over seeds {p['seed']} to {p['seed'] + p['seeds'] - 1}."
    if p["seeds"] == 1:
        seeds = f"Seed {p['seed']} alone, so the spread is unknown."
    return (
        f"{seeds} Each head trains with its own copy of one encoder, for {p['steps']:,} steps on the same "
        f"batches of {p['batch']} tasks. A task has {p['context']} context rows and {p['queries']} queries. "
        f"{p['calibration_tasks']} other tasks calibrate, and {p['test_tasks']} more test."
    )


def verdict(report: Report) -> str:
    """Whether the results can rank the heads, as a sentence."""
    if report["passed"]:
        return "Every head clearly beat its baseline on every seed, and the axis audit holds."
    return "These results do not rank the heads. If one has not learned, raise --steps."
