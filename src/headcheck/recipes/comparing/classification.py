"""Retrieval with six heads and with one, against a linear head."""

import dataclasses
from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor

from headcheck.impl import Tasks, ece, sample_classification, tabular
from headcheck.recipes.comparing.protocol import (
    BASELINE,
    CLASSIFIERS,
    COPIES,
    LINEAR,
    MULTI,
    TRUTH,
    Protocol,
    Report,
    Results,
    Scores,
)
from headcheck.recipes.comparing.training import Predictor, Trial
from headcheck.support.progress import Progress

FEATURES = 2  # so that a task can be drawn


class Classifier(Predictor):
    """An encoder with one of the three classification heads."""

    def __init__(self, name: str, trial: Trial) -> None:
        d, self.n_classes = trial.protocol.d_model, trial.protocol.classes
        encoder, rng = trial.start(self.n_classes)
        if name == LINEAR:
            super().__init__(encoder, tabular.LinearClassificationHead(d, rng))
        else:
            n_heads = 6 if name == MULTI else 1
            super().__init__(encoder, tabular.RetrievalClassificationHead(d, n_heads, rng=rng))

    def forward(self, tasks: Tasks) -> tuple[Tensor, tabular.Readout | None]:
        """The logits, and what was read, if this head reads."""
        context, query = self.encoder(tasks.context_x, tasks.context_y, tasks.query_x)
        if isinstance(self.head, tabular.LinearClassificationHead):
            return self.head(query, self.n_classes), None
        readout = self.head(query, context, tasks.context_y, self.n_classes)
        return readout.logits, readout

    def loss(self, tasks: Tasks) -> Tensor:
        return tabular.class_nll(self(tasks)[0], tasks.query_y)


def scores(logits: Tensor, labels: Tensor) -> Scores:
    """The accuracy, NLL and ECE of some logits."""
    return {
        "accuracy": (logits.argmax(-1) == labels).double().mean().item(),
        "nll": tabular.class_nll(logits, labels).item(),
        "ece": ece(logits.softmax(-1).flatten(0, 1), labels.flatten()),
    }


def calibrated_scores(model: Classifier, trial: Trial) -> Scores:
    """Score on the test tasks, before and after fitting a temperature on the calibration tasks."""
    temperature = tabular.fit_temperature([(model(trial.calibration)[0], trial.calibration.query_y)])
    logits, labels = model(trial.test)[0], trial.test.query_y
    scaled = scores(logits / temperature, labels)
    after = {"temperature": temperature, "scaled_nll": scaled["nll"], "scaled_ece": scaled["ece"]}
    return scores(logits, labels) | after


def frequency_logits(tasks: Tasks, n_classes: int) -> Tensor:
    """The baseline, which ignores the features: each class's count in the context, plus one."""
    counts = F.one_hot(tasks.context_y, n_classes).sum(1, keepdim=True) + 1
    return counts.log().expand(-1, tasks.query_y.shape[1], -1)


def axis_audit(readout: tabular.Readout) -> Scores:
    """The length of each last axis, and how far its sum is from 1 at worst."""
    found: Scores = {}
    for axis, values in (("rows", readout.read_weights), ("classes", readout.probs)):
        found |= {axis: values.shape[-1], f"{axis}_error": (values.double().sum(-1) - 1).abs().max().item()}
    return found


def duplication(model: Classifier, tasks: Tasks) -> Scores:
    """Measure how a query's prediction changes when its nearest context row is repeated."""
    n_tasks, n_context = tasks.context_y.shape
    task, rows = torch.arange(n_tasks), torch.arange(n_context).expand(n_tasks, -1)
    nearest = (tasks.context_x - tasks.query_x[:, :1]).norm(dim=2).argmin(1)
    found: Scores = {}
    guesses = []
    for copies in COPIES:
        order = torch.cat([rows, nearest[:, None].expand(-1, copies - 1)], 1)
        x, y = tasks.context_x[task[:, None], order], tasks.context_y[task[:, None], order]
        logits, readout = model(dataclasses.replace(tasks, context_x=x, context_y=y))
        probs = logits[:, 0].softmax(-1)
        guesses.append(probs.argmax(-1))
        found[f"prob_{copies}"] = probs[task, tasks.context_y[task, nearest]].mean().item()
        if readout is not None:
            found[f"mass_{copies}"] = (
                readout.read_weights[:, 0][order == nearest[:, None]].sum().item() / n_tasks
            )
    return found | {"changed": (guesses[-1] != guesses[0]).double().mean().item()}


def compare_classifiers(protocol: Protocol, seed: int, progress: Progress) -> tuple[Results, Report]:
    """The tables of one seed, and a test task of median difficulty with its read weights."""
    sizes = (protocol.context, protocol.queries, FEATURES, protocol.classes)
    trial = Trial(protocol, seed, lambda count, rng: sample_classification(count, *sizes, rng))
    test = trial.test
    results: Results = defaultdict(dict)
    shown = int(test.truth.amax(2).mean(1).median(0).indices)
    weights = {}
    for name in CLASSIFIERS:
        model = Classifier(name, trial)
        results["cost"][name] = trial.train(model, progress)
        results["classification"][name] = calibrated_scores(model, trial)
        results["duplication"][name] = duplication(model, test)
        if (readout := model(test)[1]) is not None:
            results["axes"][name] = axis_audit(readout)
            weights[name] = readout.read_weights[shown].tolist()
    results["classification"][BASELINE] = scores(frequency_logits(test, protocol.classes), test.query_y)
    results["classification"][TRUTH] = scores(test.truth.log(), test.query_y)
    return results, {part: values[shown].tolist() for part, values in vars(test).items()} | {
        "weights": weights
    }
