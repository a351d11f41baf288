"""The reports of `finetune` and `predict`, and the lines that come before the training."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from headcheck.recipes.finetuning.dataset import Dataset
from headcheck.support.names import listed
from headcheck.support.reporting import Report
from headcheck.support.reporting.blocks import Block, Code, Table
from headcheck.support.reporting.markup import printable

MOST_CLASSES = 10  # shown one by one


def _line(title: str, text: str) -> str:
    return f"{title:<11}{text}"


def note(text: str) -> str:
    """The line for a note."""
    return _line("Note", text)


def dataset(data: Dataset) -> Iterator[str]:
    """The lines on the data: its size, its classes and how it was read."""
    examples = data.examples
    yield _line("Data", f"{examples.name}: {len(data.train):,} to train on, {len(data.held_out):,} held out")
    yield _line("Classes", listed(examples.classes, MOST_CLASSES))
    yield from map(note, examples.notes)


def backbone(name: str, pool: str, error: float) -> str:
    """The line on the loaded backbone."""
    return _line("Backbone", f"{name}, {pool} pooling; hidden states within {error:.0e} of transformers'")


def step_zero(start: Mapping[str, float], n_classes: int) -> str:
    """The line on the untrained head's loss and accuracy."""
    verdict = "ok"
    if not start["loss_ok"]:
        verdict = "WARNING, the new head starts out sure of itself"
    elif not start["accuracy_ok"]:
        verdict = "WARNING, an untrained head beats chance, so the labels may show in the texts"
    loss = f"loss {start['loss']:.3f} against ln {n_classes} = {start['expected_loss']:.3f}"
    return _line(
        "Step 0", f"{loss}, accuracy {start['accuracy']:.3f} against {start['chance']:.3f}: {verdict}"
    )


def result(report: Mapping[str, Any]) -> Iterator[str]:
    """The lines on what was trained, how well it does, and where it was saved."""
    recipe, counts, losses, accuracy = (report[key] for key in ("recipe", "parameters", "losses", "accuracy"))
    how = f"LoRA r={recipe['lora']['r']}" if recipe["lora"] else f"--freeze {recipe['regime']}"
    share = f"{counts['trainable']:,} of {counts['total']:,} parameters"
    yield _line("Trainable", f"{100 * report['trainable_fraction']:.3g}%: {share} ({how})")
    last = losses[-max(1, len(losses) // 10) :]
    yield _line("Trained", f"{len(losses):,} steps, to a loss of {sum(last) / len(last):.3f}")

    right, held_out = (sum(entry[key] for entry in report["classes"]) for key in ("right", "held_out"))
    majority = f"always naming the commonest class gives {report['majority_accuracy']:.4f}"
    yield _line("Held out", f"accuracy {accuracy:.4f} ({right:,} of {held_out:,}); {majority}")
    for entry in sorted(report["classes"], key=lambda e: e["right"] / e["held_out"])[:MOST_CLASSES]:
        yield _line("", f"{entry['name']}: {entry['right']:,} of {entry['held_out']:,}")
    if accuracy <= report["majority_accuracy"]:
        yield note("it does no better than that: try more --steps, another --lr, or more examples")
    for key, name in (("bar", "the calibrated bar"), ("min_accuracy", "--min-accuracy")):
        if report[key] is not None:
            yield _line(
                "Bar", f"{'reached' if accuracy >= report[key] else 'MISSED'} {name}, {report[key]:g}"
            )
    yield _line(
        "Saved", f"{report['out']}; try: headcheck finetune predict {shlex.quote(report['out'])} TEXT"
    )


class FinetuneReport(Report):
    """What was trained, and its accuracy on the held-out texts."""

    def blocks(self) -> list[Block]:
        return [Code("\n".join(result(self)))]


class PredictionsReport(Report):
    """Each text's label. Beside the usual formats it renders as "tsv": label, probability and text."""

    def _rows(self) -> list[list[str]]:
        rows = (
            (row["label"], f"{max(row['probabilities']):.4f}", row["text"]) for row in self["predictions"]
        )
        return [[" ".join(cell.split()) for cell in row] for row in rows]

    def blocks(self) -> list[Block]:
        return [Table(["label", "probability", "text"], self._rows())]

    def render(self, format: str) -> str:
        if format == "tsv":
            return printable("".join("\t".join(row) + "\n" for row in self._rows()))
        return super().render(format)
