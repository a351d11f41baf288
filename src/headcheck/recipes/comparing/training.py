"""The part of the protocol that gives every head the same tasks, the same start and the same steps."""

import copy
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from headcheck.impl import PCG32, InContextConfig, InContextEncoder, Tasks
from headcheck.recipes.comparing.protocol import Protocol, Scores
from headcheck.support.progress import Progress

WARM_UP = 0.1  # of the steps


class Predictor(nn.Module):
    """An encoder of its own and a head."""

    def __init__(self, encoder: InContextEncoder, head: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = head

    def loss(self, tasks: Tasks) -> Tensor:
        raise NotImplementedError


class Trial:
    """One seed of one kind of task. The three splits share no task, and `steps` changes no held-out one."""

    def __init__(self, protocol: Protocol, seed: int, sample: Callable[[int, PCG32], Tasks]) -> None:
        self.protocol, self.seed, self._sample = protocol, seed, sample
        self._training = PCG32(seed).substream("sample")
        self.test = sample(protocol.test_tasks, self._training)
        self.calibration = sample(protocol.calibration_tasks, self._training)

    def start(self, n_classes: int | None) -> tuple[InContextEncoder, PCG32]:
        """A new encoder, with the same weights at every call, and the generator for its head."""
        p, rng = self.protocol, PCG32(self.seed).substream("init")
        features = self.test.context_x.shape[2]
        config = InContextConfig(features, p.d_model, p.n_heads, p.n_layers, p.d_ff, n_classes)
        return InContextEncoder(config, rng), rng

    def train(self, model: Predictor, progress: Progress) -> Scores:
        """Train and freeze `model`, on the same batches at every call. Returns what it cost."""
        p, rng = self.protocol, copy.copy(self._training)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        seconds = 0.0
        for step in range(p.steps):
            tasks = self._sample(p.batch, rng)
            rise, fall = (step + 1) / (WARM_UP * p.steps), (1 - step / p.steps) / (1 - WARM_UP)
            optimizer.param_groups[0]["lr"] = p.learning_rate * min(rise, fall, 1)
            began = time.process_time()
            optimizer.zero_grad()
            torch.autograd.backward(model.loss(tasks))
            optimizer.step()
            seconds += time.process_time() - began
            progress.step()
        model.eval().requires_grad_(False)
        began = time.process_time()
        model(self.test)
        return {
            "predict_ms": (time.process_time() - began) * 1e6 / self.test.query_y.numel(),
            "train_seconds": seconds,
            "head_parameters": sum(weight.numel() for weight in model.head.parameters()),
            "encoder_parameters": sum(weight.numel() for weight in model.encoder.parameters()),
        }
