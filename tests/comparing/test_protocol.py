"""The comparison is fair, leaks nothing, and computes what its tables say."""

import dataclasses
import math
from statistics import NormalDist

import pytest
import torch
from torch import nn

from headcheck.impl import Tasks, sample_classification, sample_regression, tabular
from headcheck.recipes.comparing import classification, regression, run
from headcheck.recipes.comparing.protocol import CLASSIFIERS, LEVELS, REGRESSORS, Protocol
from headcheck.recipes.comparing.training import Trial
from headcheck.support.progress import Progress

TINY = Protocol(seeds=2, steps=3, context=8, queries=5, batch=2, test_tasks=12, calibration_tasks=12)


def class_trial(protocol=TINY):
    return Trial(protocol, 0, lambda count, rng: sample_classification(count, 8, 5, 2, 4, rng))


def real_trial():
    return Trial(TINY, 0, lambda count, rng: sample_regression(count, 8, 5, 1, rng, True))


@pytest.mark.parametrize(
    ("new_trial", "build", "names"),
    [(class_trial, classification.Classifier, CLASSIFIERS), (real_trial, regression.Regressor, REGRESSORS)],
)
def test_every_head_gets_the_same_start_and_the_same_batches_and_no_held_out_task(new_trial, build, names):
    trial, starts, inputs = new_trial(), [], []
    for name in names:
        model, calls = build(name, trial), []
        starts.append(nn.utils.parameters_to_vector(model.encoder.parameters()).detach())
        model.encoder.register_forward_pre_hook(lambda _, arguments, calls=calls: calls.append(arguments))
        trial.train(model, Progress())
        assert not torch.equal(nn.utils.parameters_to_vector(model.encoder.parameters()), starts[-1])
        inputs.append(calls[:-1])  # the last call is the timed prediction
    torch.testing.assert_close((starts[1:], inputs[1:]), (starts[:1] * 2, inputs[:1] * 2), rtol=0, atol=0)
    tasks = torch.cat([trial.test.context_x, trial.calibration.context_x, *(x for x, _, _ in inputs[0])])
    assert len(tasks.unique(dim=0)) == 12 + 12 + 3 * 2


def test_more_steps_are_tested_on_the_same_tasks():
    assert torch.equal(
        class_trial(dataclasses.replace(TINY, steps=9)).test.query_x, class_trial().test.query_x
    )


@pytest.mark.parametrize(("split", "matters"), [("test", False), ("calibration", True)])
def test_the_temperature_depends_on_the_calibration_labels_alone(split, matters):
    trial = class_trial()
    model = classification.Classifier("multi-head", trial).requires_grad_(False)
    before, tasks = classification.calibrated_scores(model, trial), getattr(trial, split)
    setattr(trial, split, dataclasses.replace(tasks, query_y=(tasks.query_y + 1) % 4))
    after = classification.calibrated_scores(model, trial)
    assert (after["temperature"] != before["temperature"]) == matters
    assert (after["nll"] == before["nll"]) == matters
    assert after["scaled_nll"] != before["scaled_nll"]


@pytest.mark.parametrize("name", REGRESSORS)
def test_no_forecast_sees_a_query_target(name):
    trial = real_trial()
    model = regression.Regressor(name, trial)
    other = dataclasses.replace(trial.test, query_y=trial.test.query_y * 9 + 100)
    torch.testing.assert_close(model(other)[:2], model(trial.test)[:2], rtol=0, atol=0)


def test_classification_scores_by_hand():
    logits = torch.tensor([[[0.9, 0.1], [0.7, 0.3]]]).log()
    expected = {"accuracy": 0.5, "nll": -math.log(0.9 * 0.3) / 2, "ece": (0.1 + 0.7) / 2}
    assert classification.scores(logits, torch.tensor([[0, 1]])) == pytest.approx(expected)


def test_regression_scores_of_a_standard_gaussian_by_hand():
    edges, y = torch.tensor([-2.0, 0.0, 1.0, 2.0]), torch.tensor([[0.0, -7.0]])
    found = regression.scores(regression.gaussian(torch.zeros(1, 2), torch.ones(1, 2), edges), y, edges)
    quantiles = {level: NormalDist().inv_cdf(level) for level in LEVELS}
    pinball = sum((level - (t < q)) * (t - q) for level, q in quantiles.items() for t in (0, -7)) / 14
    expected = {"coverage": 0.5, "width": 2 * 1.644854, "rmse": 7 / math.sqrt(2), "crossing": 0}
    expected |= {"nll": -math.log(0.341345 * 0.5) / 2, "pinball": pinball}
    assert found == pytest.approx(expected, rel=1e-5)


def test_duplication_with_even_read_weights_counts_rows():
    model = classification.Classifier("single-head", class_trial()).requires_grad_(False)
    model.head.q_proj.weight.zero_()
    x = torch.tensor([[[0.0, 0], [1, 1], [5, 5]]])
    found = classification.duplication(model, Tasks(x, torch.tensor([[0, 0, 3]]), x[:, 2:] - 1, None, None))
    shares = {1: 1 / 3, 2: 2 / 4, 8: 8 / 10}
    expected = {
        f"{column}_{copies}": share for column in ("mass", "prob") for copies, share in shares.items()
    }
    assert found == pytest.approx(expected | {"changed": 1}, rel=1e-4)


def test_an_outlier_is_scored_in_the_units_of_the_clean_context():
    trial = real_trial()
    model = regression.Regressor("scalar", trial).requires_grad_(False)
    model.head.mlp[2].weight.zero_()  # so it predicts the context's mean, which the outlier raises by 10 / 8
    rmse = (regression.units(trial.test).query - 10 / 8).square().mean().sqrt().item()
    assert regression.with_outlier(model, trial.test)["rmse"] == pytest.approx(rmse, rel=1e-5)


def test_a_seed_gives_the_same_numbers_wherever_it_stands_and_whatever_torch_has_drawn():
    both = run.compare(TINY, Progress())["results"]
    torch.rand(3)
    second = run.compare(dataclasses.replace(TINY, seed=1, seeds=1), Progress())["results"]
    for table in both.keys() - {"cost"}:
        for head, figures in both[table].items():
            for key, figure in figures.items():
                assert second[table][head][key]["values"] == figure["values"][1:]
    rmse = both["regression"]["bar"]["rmse"]
    a, b = rmse["values"]
    assert a != b
    assert (rmse["mean"], rmse["sd"]) == pytest.approx(((a + b) / 2, abs(a - b) / math.sqrt(2)))


def test_a_head_near_its_baseline_and_a_sum_that_is_off_are_faults():
    weights, probs = torch.full((2, 4, 7), 1 / 7), torch.full((2, 4, 3), 1 / 7)
    rows = ("baseline", "true rule")
    accuracies = zip(CLASSIFIERS + rows, [0.7, 0.45, 0.43, 0.4, 0.8], strict=True)
    errors = zip(REGRESSORS + rows, [0.94, 0.96, math.nan, 1, 0.5], strict=True)
    results = {
        "classification": {name: {"accuracy": value} for name, value in accuracies},
        "regression": {name: {"rmse": value} for name, value in errors},
        "axes": {"multi-head": classification.axis_audit(tabular.Readout(probs.log(), probs, weights))},
    }
    assert run.faults(5, results) == [
        "seed 5: linear has not learned: accuracy 0.430, where 0.440 is needed",
        "seed 5: bar has not learned: rmse 0.960, where 0.950 is needed",
        "seed 5: quantile has not learned: rmse nan, where 0.950 is needed",
        "seed 5: multi-head: a sum over the classes is 5.7e-01 from 1",
    ]
