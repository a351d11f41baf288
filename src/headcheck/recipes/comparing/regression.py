"""The scalar, bar and quantile heads on heteroscedastic tasks. Units are context standard deviations."""

import dataclasses
from collections import defaultdict
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from headcheck.impl import Tasks, sample_regression, tabular
from headcheck.recipes.comparing.protocol import (
    BAR,
    BASELINE,
    LEVELS,
    OUTLIER,
    REGRESSORS,
    SCALAR,
    THIRDS,
    TRUTH,
    Protocol,
    Report,
    Results,
    Scores,
)
from headcheck.recipes.comparing.training import Predictor, Trial
from headcheck.support.progress import Progress

X_LIMIT = 2.0  # of the sampler's one feature
GRID = 81


class Forecast(NamedTuple):
    """A head's prediction for each query, in a form that every head can be scored on."""

    point: Tensor  # [B, Nq]
    quantiles: Tensor  # [B, Nq, L], at LEVELS
    masses: Tensor | None = None  # [B, Nq, K], on the bar head's buckets


def borders(protocol: Protocol) -> Tensor:
    """The borders of the bar head's buckets."""
    return torch.linspace(-protocol.bar_limit, protocol.bar_limit, protocol.buckets + 1)


def units(tasks: Tasks) -> tabular.Normalized:
    """The tasks' targets, standardised by their contexts."""
    return tabular.normalize_targets(tasks.context_y, tasks.query_y)


def gaussian(mean: Tensor, sd: Tensor, edges: Tensor) -> Forecast:
    """The forecast of a normal distribution. The two end buckets take the tails, as the bar head's do."""
    centre, spread = mean[..., None], sd[..., None]
    cdf = torch.special.ndtr((edges[1:-1].double() - centre) / spread)
    masses = F.pad(F.pad(cdf, (1, 0)), (0, 1), value=1).diff()
    return Forecast(mean, centre + spread * torch.special.ndtri(torch.tensor(LEVELS)), masses)


class Regressor(Predictor):
    """An encoder with one of the three regression heads."""

    head: tabular.ScalarHead | tabular.BarHead | tabular.QuantileHead

    def __init__(self, name: str, trial: Trial) -> None:
        d, edges = trial.protocol.d_model, borders(trial.protocol)
        encoder, rng = trial.start(None)
        if name == SCALAR:
            super().__init__(encoder, tabular.ScalarHead(d, rng))
        elif name == BAR:
            super().__init__(encoder, tabular.BarHead(d, edges, rng))
        else:
            super().__init__(encoder, tabular.QuantileHead(d, LEVELS, rng))
        self.edges = edges
        self.residual = torch.ones(())  # the sd that is lent to the scalar head, which has none

    def _outputs(self, tasks: Tasks) -> Tensor:
        outputs: Tensor = self.head(self.encoder(tasks.context_x, units(tasks).context, tasks.query_x)[1])
        return outputs

    def loss(self, tasks: Tasks) -> Tensor:
        return self.head.loss(self._outputs(tasks), units(tasks).query)

    def calibrate(self, tasks: Tasks) -> None:
        if isinstance(self.head, tabular.ScalarHead):
            self.residual = self.loss(tasks).sqrt()

    def forward(self, tasks: Tasks) -> Forecast:
        outputs = self._outputs(tasks)
        if isinstance(self.head, tabular.ScalarHead):
            return gaussian(outputs, self.residual, self.edges)
        if isinstance(self.head, tabular.BarHead):
            return Forecast(
                self.head.mean(outputs), self.head.quantiles(outputs, LEVELS), outputs.softmax(-1)
            )
        return Forecast(outputs[..., LEVELS.index(0.5)], outputs)


def _interval(quantiles: Tensor, y: Tensor) -> Scores:
    lower, upper = quantiles[..., 0], quantiles[..., -1]
    return {"coverage": tabular.coverage(lower, upper, y), "width": tabular.interval_width(lower, upper)}


def scores(forecast: Forecast, y: Tensor, edges: Tensor) -> Scores:
    """A forecast's errors, and the coverage and width of its intervals."""
    found = _interval(forecast.quantiles, y) | {
        "rmse": F.mse_loss(forecast.point, y).sqrt().item(),
        "pinball": tabular.pinball_loss(forecast.quantiles, y, LEVELS).item(),
        "crossing": tabular.crossing_rate(forecast.quantiles),
    }
    if forecast.masses is not None:
        mass = forecast.masses.gather(-1, torch.bucketize(y, edges[1:-1], right=True)[..., None])
        found["nll"] = -mass.clamp_min(torch.finfo().tiny).log().mean().item()
    return found


def by_noise(forecast: Forecast, tasks: Tasks) -> Scores:
    """Coverage and width in each third of the range of x, along which the noise grows."""
    third = torch.bucketize(tasks.query_x[..., 0].contiguous(), torch.tensor([-X_LIMIT, X_LIMIT]) / 3)
    y = units(tasks).query
    return {
        f"{column}_{name}": value
        for index, name in enumerate(THIRDS)
        for column, value in _interval(forecast.quantiles[third == index], y[third == index]).items()
    }


def with_outlier(model: Regressor, tasks: Tasks) -> Scores:
    """The tasks with one context target of each far too high, in the units of the clean context."""
    clean, targets = units(tasks), tasks.context_y.clone()
    targets[:, :1] += OUTLIER * clean.std
    spoilt = dataclasses.replace(tasks, context_y=targets)
    own, forecast = units(spoilt), model(spoilt)
    stretch, shift = own.std / clean.std, (own.mean - clean.mean) / clean.std
    point, quantiles = (
        forecast.point * stretch + shift,
        forecast.quantiles * stretch[..., None] + shift[..., None],
    )
    return scores(Forecast(point, quantiles), clean.query, model.edges)


def true_forecast(tasks: Tasks, edges: Tensor) -> Forecast:
    """The forecast of the rule that generated the tasks."""
    scale, (mean, sd) = units(tasks), tasks.truth.unbind(-1)
    return gaussian((mean - scale.mean) / scale.std, sd / scale.std, edges)


def _example(protocol: Protocol, seed: int, models: dict[str, Regressor]) -> Report:
    """One more unseen task, with enough queries to draw a curve through, in the order of x."""
    task = sample_regression(1, protocol.context, GRID, 1, seed, heteroscedastic=True)
    order, y = task.query_x[0, :, 0].argsort(), units(task)
    forecasts = {name: model(task) for name, model in models.items()}
    forecasts[TRUTH] = true_forecast(task, borders(protocol))
    return {
        "context_x": task.context_x.flatten().tolist(),
        "context_y": y.context[0].tolist(),
        "query_x": task.query_x[0, order, 0].tolist(),
        "query_y": y.query[0, order].tolist(),
        "forecasts": {
            name: {
                "point": forecast.point[0, order].tolist(),
                "lower": forecast.quantiles[0, order, 0].tolist(),
                "upper": forecast.quantiles[0, order, -1].tolist(),
            }
            for name, forecast in forecasts.items()
        },
    }


def compare_regressors(protocol: Protocol, seed: int, progress: Progress) -> tuple[Results, Report]:
    """The tables of one seed, and one task's intervals."""
    sizes = (protocol.context, protocol.queries, 1)
    trial = Trial(
        protocol, seed, lambda count, rng: sample_regression(count, *sizes, rng, heteroscedastic=True)
    )
    test, y, edges = trial.test, units(trial.test).query, borders(protocol)
    results: Results = defaultdict(dict)

    def record(name: str, forecast: Forecast) -> None:
        results["regression"][name] = scores(forecast, y, edges)
        results["noise"][name] = by_noise(forecast, test)

    models = {name: Regressor(name, trial) for name in REGRESSORS}
    for name, model in models.items():
        results["cost"][name] = trial.train(model, progress)
        model.calibrate(trial.calibration)
        record(name, model(test))
        results["outlier"][name] = with_outlier(model, test)
    record(BASELINE, gaussian(torch.zeros_like(y), torch.ones_like(y), edges))
    record(TRUTH, true_forecast(test, edges))
    low, high = edges[0].item(), edges[-1].item()
    results["buckets"][BAR] = {
        "count": protocol.buckets,
        "low": low,
        "high": high,
        "bucket_width": (high - low) / protocol.buckets,
        "out_of_range": ((y < low) | (y > high)).double().mean().item(),
    }
    return results, _example(protocol, seed, models)
