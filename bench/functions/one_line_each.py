"""One line with an oracle for each of ten functions, which `run.py` cuts from their libraries."""

import colorsys
import math

import numpy as np
import outside
import torch
import torchcrf
from scipy import special

import headcheck

torch.manual_seed(0)
NORM, CRF = outside.LlamaRMSNorm(8), torchcrf.CRF(3)
torch.nn.init.normal_(NORM.weight)


def rms_norm(x):
    return NORM.weight.detach().numpy() * x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6)


def rotary(q, k, cos, sin):
    def turned(x):
        first, second = np.split(x, 2, -1)
        return x * cos[:, None] + np.concatenate([-second, first], -1) * sin[:, None]

    return turned(q), turned(k)


def dice(logits, targets, boxes):
    p = special.expit(logits).reshape(len(logits), -1)
    return (1 - (2 * (p * targets).sum(1) + 1) / (p.sum(1) + targets.sum(1) + 1)).sum() / boxes


def focal(logits, targets, boxes):
    log_p = special.log_expit(np.where(targets, logits, -logits))
    return -(np.where(targets, 0.25, 0.75) * (1 - np.exp(log_p)) ** 2 * log_p).mean(1).sum() / boxes


def alibi(mask, heads, dtype):
    slopes = 2.0 ** (-8 * np.arange(1, heads + 1) / heads)
    return (slopes[:, None] * ((mask.cumsum(1) - 1) * mask)[:, None]).reshape(-1, 1, mask.shape[1])


def entropy(logits):
    return -(special.softmax(logits, -1) * special.log_softmax(logits, -1)).sum(-1)


def angle(x, y):
    def complex_unit(v):
        v = np.pad(v, [(0, 0), (0, v.shape[1] % 2)])
        real, imaginary = np.split(v / np.maximum(np.linalg.norm(v, axis=1, keepdims=True), 1e-12), 2, 1)
        return real + 1j * imaginary

    ratio = (complex_unit(x) * complex_unit(y).conj()).sum(1)
    return np.abs(ratio.real + ratio.imag)


def hsv(image):
    converted = np.apply_along_axis(lambda pixel: colorsys.rgb_to_hsv(*pixel), 1, image)
    return converted * np.array([2 * math.pi, 1, 1])[:, None, None]


def distortion(estimate, target, zero_mean):
    epsilon = np.finfo(np.float32).eps
    estimate, target = (x - x.mean(-1, keepdims=True) for x in (estimate, target))
    signal = (
        ((estimate * target).sum(-1) + epsilon)[:, None] / ((target**2).sum(-1) + epsilon)[:, None] * target
    )
    return 10 * np.log10(((signal**2).sum(-1) + epsilon) / (((signal - estimate) ** 2).sum(-1) + epsilon))


def partition(crf, emissions, mask):
    start, end, moves = (p.detach().double().numpy() for p in crf.parameters())
    totals = []
    for row, real in zip(emissions.swapaxes(0, 1), mask.T, strict=True):
        scores = start + row[0]
        for emission in row[real][1:]:
            scores = special.logsumexp(scores[:, None] + moves, 0) + emission
        totals.append(special.logsumexp(scores + end))
    return np.array(totals)


def normalizer(emissions, mask):
    return outside._compute_normalizer(CRF, emissions, mask)


test_norm = headcheck.tests(NORM, "float[B T 8] -> [B T 8]", oracle=rms_norm)
test_rotary = headcheck.tests(
    outside.apply_rotary_pos_emb,
    "float[B H T 2*D], float[B H T 2*D], float[B T 2*D], float[B T 2*D] -> [B H T 2*D], [B H T 2*D]",
    oracle=rotary,
)
test_dice = headcheck.tests(outside.dice_loss, "float[B H W], ids[B H*W]<2, 3 -> []", oracle=dice)
test_focal = headcheck.tests(
    outside.sigmoid_focal_loss, "float[B C], ids[B C]<2.float(), 3 -> []", oracle=focal
)
test_alibi = headcheck.tests(
    outside.build_alibi_tensor,
    "mask[B T].long(), 4, torch.float32 -> [4*B 1 T]",
    oracle=alibi,
    padding_side="both",
)
test_entropy = headcheck.tests(outside.entropy_from_logits, "float[B T C] -> [B T]", oracle=entropy)
test_angle = headcheck.tests(outside.pairwise_angle_sim, "float[B D], float[B D] -> [B]", oracle=angle)
test_hsv = headcheck.tests(outside.rgb_to_hsv, "prob[B 3 H W] -> [B 3 H W]", oracle=hsv)
test_distortion = headcheck.tests(
    outside.scale_invariant_signal_distortion_ratio,
    "float[B T>=3], float[B T], zero_mean=True -> [B]",
    oracle=distortion,
)
test_normalizer = headcheck.tests(
    normalizer, "float[T B 3], mask[T B] -> [B]", oracle=lambda *given: partition(CRF, *given)
)
