"""Faults from public reports, each rebuilt in a few lines of our own with its fixed twin and a NumPy oracle.

A function's first argument says whether it is the fixed twin.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy import special, stats


class Reported(NamedTuple):
    report: str
    what: str
    line: str
    function: Callable
    oracle: Callable
    options: dict


REPORTED = []


def reported(report, line, oracle, **options):
    def register(function):
        REPORTED.append(Reported(report, function.__doc__, line, function, oracle, options))
        return function

    return register


def weights(*shape):
    return np.random.default_rng(shape).normal(size=shape).round(2)


def like(x, array):
    return torch.tensor(array).to(x)


def widened(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


# Attention and positions

QKV = "float[B T 4], float[B T 4], float[B T 4], mask[B T] -> [B T 4]"


def attention(q, k, v, mask):
    return special.softmax(np.where(mask[:, None], q @ k.swapaxes(1, 2) / 2, -np.inf), -1) @ v


@reported("huggingface/pytorch-image-models#2236", QKV, attention)
def mask_after_softmax(fixed, q, k, v, mask):
    """The mask is applied after the softmax"""
    scores, hidden = q @ k.mT / 2, ~mask[:, None]
    if fixed:
        return scores.masked_fill(hidden, -math.inf).softmax(-1) @ v
    return scores.softmax(-1).masked_fill(hidden, -math.inf) @ v


@reported("hyunwoongko/transformer#40", QKV, attention)
def mask_on_queries(fixed, q, k, v, mask):
    """The padding mask lies along the queries"""
    return (q @ k.mT / 2).masked_fill(~mask.unsqueeze(1 if fixed else 2), -1e4).softmax(-1) @ v


@reported(
    "InseeFrLab/torchTextClassifiers#92",
    "float[B T 4], mask[B T] -> [B 3 4]",
    lambda x, mask: attention(weights(3, 4)[None], x, x, mask),
)
def mask_inverted(fixed, x, mask):
    """Label attention inverts its mask"""
    queries = like(x, weights(3, 4)).expand(len(x), 3, 4)
    return F.scaled_dot_product_attention(queries, x, x, (mask if fixed else ~mask)[:, None])


@reported(
    "Kyubyong/transformer#69",
    "float[B T 4] * mask[B T][..., None] -> [B T 4]",
    lambda x: special.softmax(np.where(x.any(-1)[:, None], x @ x.swapaxes(1, 2) / 2, -1e4), -1) @ x,
)
def padding_by_sum(fixed, x):
    """A vector whose entries sum to zero is taken for padding"""
    size = x.abs().sum(-1) if fixed else x.sum(-1).abs()
    return (x @ x.mT / 2).masked_fill(size[:, None] == 0, -1e4).softmax(-1) @ x


def additive(query, states, mask):
    energy = np.tanh(states @ weights(4, 4) + query[:, None]) @ weights(4)
    return (special.softmax(np.where(mask, energy, -np.inf), -1)[..., None] * states).sum(1)


@reported("tensorflow/tensorflow#512", "float[B 4], float[B T 4], mask[B T] -> [B 4]", additive)
def no_mask(fixed, query, states, mask):
    """A decoder attends to the encoder's padding"""
    energy = (states @ like(query, weights(4, 4)) + query[:, None]).tanh() @ like(query, weights(4))
    energy = energy.masked_fill(~mask, -math.inf) if fixed else energy
    return (energy.softmax(-1)[..., None] * states).sum(1)


def rotary(x):
    turned = (x[..., ::2] + 1j * x[..., 1::2]) * np.exp(1j * np.arange(x.shape[1])[:, None, None] * [1, 0.01])
    return np.stack([turned.real, turned.imag], -1).reshape(x.shape)


def rotate(x, axis=1, pairs=True):
    angles = torch.arange(x.shape[axis])[:, None] * torch.tensor([1, 1, 0.01, 0.01], dtype=torch.float64)
    angles = angles[:, None] if axis == 1 else angles
    other = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    other = other if pairs else torch.cat([-x[..., 2:], x[..., :2]], -1)
    return x * angles.cos().to(x) + other * angles.sin().to(x)


@reported("mlfoundations/open_lm#4", "float[B T H 4] -> [B T H 4]", rotary)
def rotary_over_heads(fixed, x):
    """Rotary positions run over the heads"""
    return rotate(x, axis=1 if fixed else 2)


@reported("TransformerLensOrg/TransformerLens#365", "float[B T H 4] -> [B T H 4]", rotary)
def rotary_halves(fixed, x):
    """Rotary positions turn halves where they should turn pairs"""
    return rotate(x, pairs=fixed)


def sinusoids(x):
    column = np.arange(x.shape[2])
    angles = np.arange(x.shape[1])[:, None] / 1e4 ** (column // 2 * 2 / x.shape[2])
    return np.broadcast_to(np.where(column % 2, np.cos(angles), np.sin(angles)), x.shape)


def table(length, width, trims=True):
    angles = torch.arange(length)[:, None] * torch.exp(torch.arange(0, width, 2) * -math.log(1e4) / width)
    made = torch.zeros(length, width)
    made[:, ::2], made[:, 1::2] = angles.sin(), angles[:, : width // 2 if trims else width].cos()
    return made


@reported("gc-os-ai/pyaptamer#607", "float[B T D] -> [B T D]", lambda x: x + sinusoids(x))
def odd_width(fixed, x):
    """Sinusoidal positions raise for an odd width"""
    return x + table(*x.shape[1:], trims=fixed).to(x)


@reported("songyangco/GETNext#2", "float[B T 4] -> [B T 4]", lambda x: x + sinusoids(x))
def positions_by_row(fixed, x):
    """Positions are added along the batch"""
    return x + (table(x.shape[1], 4) if fixed else table(len(x), 4)[:, None]).to(x)


@reported("tatp22/multidim-positional-encoding#2", "float[B T 4] -> [B T 4]", sinusoids)
def one_row(fixed, x):
    """The encoding has one row, whatever the batch"""
    return table(x.shape[1], 4).to(x).repeat(len(x) if fixed else 1, 1, 1)


@reported(
    "StarlightSearch/EmbedAnything#213",
    "float[B T D], mask[B T] -> [B D]",
    lambda x, mask: x[np.arange(len(x)), mask.argmax(1)],
    padding_side="both",
)
def first_position(fixed, x, mask):
    """CLS pooling reads position 0 under left padding"""
    return x[torch.arange(len(x)), mask.int().argmax(1)] if fixed else x[:, 0]


# Norms and activations

ROWS = "float[B D] -> [B D]"


def rms_norm(x):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5)


def layer_norm(x):
    return rms_norm(x - x.mean(-1, keepdims=True))


@reported("mosaicml/llm-foundry#371", ROWS, rms_norm)
def divides_by_rsqrt(fixed, x):
    """RMSNorm divides by the reciprocal root"""
    scale = (widened(x).square().mean(-1, keepdim=True) + 1e-5).rsqrt()
    return (x * scale if fixed else x / scale).to(x)


@reported("huggingface/pytorch-image-models#2380", "float[B 8] -> [B 8]", rms_norm)
def variance_for_square(fixed, x):
    """RMSNorm uses the variance"""
    size = widened(x).square().mean(-1, keepdim=True) if fixed else widened(x).var(-1, keepdim=True)
    return (x * (size + 1e-5).rsqrt()).to(x)


@reported("tracel-ai/burn#2185", "float[B 8] -> [B 8]", layer_norm)
def epsilon_outside(fixed, x):
    """LayerNorm adds its epsilon outside the root"""
    variance, mean = torch.var_mean(widened(x), -1, correction=0, keepdim=True)
    return ((x - mean) / ((variance + 1e-5).sqrt() if fixed else variance.sqrt() + 1e-5)).to(x)


@reported("reczoo/FuxiCTR#23", "float[B 3 4] -> [B 3 4]", layer_norm)
def two_axes(fixed, x):
    """LayerNorm runs over all fields at once"""
    return F.layer_norm(x, [4] if fixed else [3, 4])


@reported("xlite-dev/LeetCUDA#335", ROWS, rms_norm)
def squares_in_half(fixed, x):
    """RMSNorm squares in float16"""
    wide = widened(x) if fixed else x
    return (wide * (wide.square().mean(-1, keepdim=True) + 1e-5).rsqrt()).to(x)


@reported("apache/mxnet#11403", "float[B D] -> [B]", lambda x: np.sqrt((x**2).sum(-1) + 1e-6))
def norm_in_half(fixed, x):
    """A norm that fits float16 overflows on the way"""
    return ((widened(x) if fixed else x).square().sum(-1) + 1e-6).sqrt().to(x)


@reported("pyg-team/pytorch_geometric#2559", "float[N D] -> [N D]", lambda x: layer_norm(x.T).T)
def root_of_variance(fixed, x):
    """Instance norm takes the root of a variance of zero"""
    centred = widened(x) - widened(x).mean(0)
    variance = centred.square().mean(0)
    return (centred / ((variance + 1e-5).sqrt() if fixed else variance.sqrt() + 1e-5)).to(x)


@reported("rushter/MLAlgorithms#30", ROWS, lambda x: np.logaddexp(0, x))
def softplus(fixed, x):
    """Softplus overflows"""
    return torch.logaddexp(torch.zeros_like(x), x) if fixed else (1 + x.exp()).log()


@reported("pytorch/pytorch#1835", "float[N] -> [N]", special.log_expit)
def log_sigmoid(fixed, x):
    """The log of a sigmoid is minus infinity"""
    return x.clamp(max=0) - (-x.abs()).exp().log1p() if fixed else x.sigmoid().log()


@reported("amdegroot/ssd.pytorch#483", "float[B C] -> [B]", lambda x: special.logsumexp(x, 1))
def one_maximum(fixed, x):
    """Log-sum-exp subtracts one maximum from every row"""
    top = x.detach().amax(1, keepdim=True) if fixed else x.detach().max()
    return ((x - top).exp().sum(1, keepdim=True).log() + top)[:, 0]


class InverseRoot(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, fixed):
        ctx.fixed, ctx.factor = fixed, (1 + widened(x).clamp(max=0).square()).rsqrt().to(x)
        return x * ctx.factor

    @staticmethod
    def backward(ctx, upstream):
        return ctx.factor**3 * (upstream if ctx.fixed else 1), None


@reported("pytorch/pytorch#4355", ROWS, lambda x: x / np.sqrt(1 + np.minimum(x, 0) ** 2))
def no_upstream(fixed, x):
    """A backward pass leaves out the incoming gradient"""
    return InverseRoot.apply(x, fixed)


@reported("layumi/Person_reID_baseline_pytorch#77", "float[B 6 H W] -> [B 6]", lambda x: x.mean((2, 3)))
def squeezed(fixed, x):
    """squeeze() drops a batch of one"""
    pooled = F.adaptive_avg_pool2d(x, 1)
    return pooled.flatten(1) if fixed else pooled.squeeze()


@reported("mead-ml/mead-baseline#365", "float[B T D], float[B T D] -> [B T D]", lambda a, b: (a + b) / 2)
def detached_layers(fixed, a, b):
    """The layers that should be fine-tuned are detached"""
    return torch.stack([a, b] if fixed else [a.detach(), b.detach()], -1).mean(-1)


# Losses

CLASSES, DISTILLED = "float[B 3], ids[B]<3 -> []", "float[B C], float[B C] -> []"
ALPHA = np.array([0.5, 1.0, 2.0])


def focal(z, y, alpha=ALPHA**0):
    log_p = special.log_softmax(z, 1)[np.arange(len(y)), y]
    return -(alpha[y] * (1 - np.exp(log_p)) ** 2 * log_p).mean()


@reported("kaidic/LDAM-DRW#6", CLASSES, focal)
def focal_of_mean(fixed, z, y):
    """Focal loss modulates the batch's mean"""
    entropy = F.cross_entropy(z, y, reduction="none" if fixed else "mean")
    return ((1 - (-entropy).exp()) ** 2 * entropy).mean()


@reported("gokulprasadthekkel/pytorch-multi-class-focal-loss#1", CLASSES, lambda z, y: focal(z, y, ALPHA))
def weight_in_probability(fixed, z, y):
    """Focal loss takes its probability from the weighted loss"""
    weighted = F.cross_entropy(z, y, like(z, ALPHA), reduction="none")
    entropy = F.cross_entropy(z, y, reduction="none") if fixed else weighted
    return ((1 - (-entropy).exp()) ** 2 * weighted).mean()


def binary_focal(z, y):
    right = special.expit(np.where(y, z, -z))
    return -(np.sqrt(1 - right + 1e-8) * np.log(right + 1e-8)).mean()


@reported("kornia/kornia#918", "float[B D], ids[B D]<2 -> []", binary_focal)
def saturated_power(fixed, z, y):
    """Focal loss with a gamma of 0.5 has a NaN gradient once the sigmoid saturates"""
    right = torch.where(y == 1, widened(z), -widened(z)).sigmoid()
    return -((1 - right + (1e-8 if fixed else 0)) ** 0.5 * (right + 1e-8).log()).mean()


def contrastive(a, b, same):
    distance = np.linalg.norm(a - b + 1e-6, axis=1)
    return np.where(same.ravel(), distance**2, np.maximum(2 - distance, 0) ** 2).mean()


def pulled_and_pushed(distance, same):
    return (same * distance**2 + (1 - same) * (2 - distance).relu() ** 2).mean()


@reported("VinhLoiIT/signet-pytorch#2", "float[B D], float[B D], ids[B]<2 -> []", contrastive)
def labels_reversed(fixed, a, b, same):
    """Contrastive loss pulls the wrong pairs together"""
    return pulled_and_pushed(F.pairwise_distance(a, b), same if fixed else 1 - same)


@reported(
    "harveyslash/Facial-Similarity-with-Siamese-Networks-in-Pytorch#27",
    "float[B D], float[B D], ids[B 1]<2 -> []",
    contrastive,
)
def every_label(fixed, a, b, same):
    """Distances of [B] meet labels of [B, 1]"""
    return pulled_and_pushed(F.pairwise_distance(a, b, keepdim=fixed), same)


def divergence(student, teacher):
    own, wanted = special.log_softmax(student, 1), special.log_softmax(teacher, 1)
    return (np.exp(wanted) * (wanted - own)).sum(1).mean()


@reported("labmlai/annotated_deep_learning_paper_implementations#66", DISTILLED, divergence)
def teacher_twice(fixed, student, teacher):
    """Distillation compares the teacher with itself"""
    own = (student if fixed else teacher.detach()).log_softmax(1)
    return F.kl_div(own, teacher.detach().log_softmax(1), reduction="batchmean", log_target=True)


@reported("microsoft/ProDA#43", DISTILLED, divergence)
def no_log(fixed, student, teacher):
    """kl_div is given probabilities"""
    own = student.log_softmax(1) if fixed else student.softmax(1)
    return F.kl_div(own, teacher.detach().softmax(1), reduction="batchmean")


@reported("HikariTJU/LD#74", DISTILLED, divergence)
def mean_over_classes(fixed, student, teacher):
    """The divergence is averaged over the classes"""
    terms = F.kl_div(student.log_softmax(1), teacher.detach().softmax(1), reduction="none")
    return (terms.sum(1) if fixed else terms.mean(1)).mean()


def asymmetric(z, y):
    right = special.expit(np.where(y, z, -z))
    return -(np.log(np.maximum(right, 1e-8)) * (1 - right) ** np.where(y, 1, 4)).sum()


@reported("huggingface/pytorch-image-models#1500", "float[B C], ids[B C]<2 -> []", asymmetric)
def in_place(fixed, z, y):
    """A loss overwrites what its backward pass needs"""
    positive = widened(z).sigmoid()
    negative = (-widened(z)).sigmoid()
    loss = y * positive.clamp(min=1e-8).log() + (1 - y) * negative.clamp(min=1e-8).log()
    times = torch.mul if fixed else torch.Tensor.mul_
    right = times(positive, y) + times(negative, 1 - y)
    return -(loss * (1 - right) ** (4 - 3 * y)).sum()


def angular_margin(x, centres):
    x, centres = (v / np.maximum(np.linalg.norm(v, axis=1, keepdims=True), 1e-12) for v in (x, centres))
    cosine = x @ centres.T
    return cosine * math.cos(0.5) - np.sqrt(np.clip(1 - cosine**2, 1e-6, 1)) * math.sin(0.5)


@reported("ronghuaiyang/arcface-pytorch#91", "float[B D], float[C D] -> [B C]", angular_margin)
def sine_of_zero(fixed, x, centres):
    """ArcFace takes the root of zero where a feature lies on its centre"""
    cosine = F.linear(F.normalize(widened(x)), F.normalize(widened(centres)))
    return cosine * math.cos(0.5) - (1 - cosine**2).clamp(1e-6 if fixed else 0, 1).sqrt() * math.sin(0.5)


SOBEL = np.outer([1, 2, 1], [1, 0, -1])


def edges(image):
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(image, [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2)
    )
    return np.sqrt((windows * SOBEL).sum((3, 4)) ** 2 + (windows * SOBEL.T).sum((3, 4)) ** 2 + 1e-6)


@reported("chaddy1004/sobel-operator-pytorch#1", "float[B H W] -> [B H W]", edges)
def flat_image(fixed, image):
    """An edge filter has a NaN gradient where the image is flat"""
    slopes = F.conv2d(image[:, None], like(image, np.stack([SOBEL, SOBEL.T])[:, None]), padding=1)
    return (widened(slopes).square().sum(1) + (1e-6 if fixed else 0)).sqrt()


def overlap(a, a_size, b, b_size):
    shared = np.maximum(np.minimum(a + a_size, b + b_size) - np.maximum(a, b), 0).prod(1)
    return shared / (a_size.prod(1) + b_size.prod(1) - shared + 1e-9)


@reported("LongxingTan/tfyolo#4", "float[B 2], prob[B 2], float[B 2], prob[B 2] -> [B]", overlap)
def apart(fixed, a, a_size, b, b_size):
    """Boxes that lie apart get an intersection"""
    sides = torch.min(a + a_size, b + b_size) - torch.max(a, b)
    shared = (sides.clamp(min=0) if fixed else sides).prod(1)
    return shared / (a_size.prod(1) + b_size.prod(1) - shared + 1e-9)


# Sequences


def advantages(rewards, values, mask):
    out = np.zeros_like(rewards)
    for b, n in enumerate(mask.sum(1)):
        errors = rewards[b, :n] + np.append(values[b, 1:n], 0) - values[b, :n]
        out[b, :n] = [errors[t:] @ 0.95 ** np.arange(n - t) for t in range(n)]
    return out


@reported("alibaba/ROLL#447", "float[B T], float[B T], mask[B T] -> [B T]", advantages)
def bootstraps_from_padding(fixed, rewards, values, mask):
    """Advantages bootstrap from the critic's values in the padding"""
    values = values * mask if fixed else values
    errors, running, out = rewards * mask + F.pad(values[:, 1:], (0, 1)) - values, 0, []
    for error in errors.unbind(1)[::-1]:
        out.append(running := error + 0.95 * running)
    return torch.stack(out[::-1], 1) * mask


TAGS, MOVES, STOPS = "float[T 3] -> [T]", weights(3, 3), weights(3)


def best_path(emissions):
    def score(path):
        moves = sum(MOVES[a, b] for a, b in itertools.pairwise(path))
        return emissions[np.arange(len(path)), path].sum() + moves + STOPS[path[-1]]

    return np.array(max(itertools.product(range(3), repeat=len(emissions)), key=score))


def viterbi(emissions, stops=True, last=torch.argmax, follows=True):
    scores, pointers = emissions[0], []
    for emission in emissions[1:]:
        scores, pointer = (scores[:, None] + like(emission, MOVES)).max(0)
        scores, pointers = scores + emission, [pointer, *pointers]
    path = [last(scores + like(scores, STOPS) if stops else scores)]
    for pointer in pointers:
        path.append(pointer[path[-1] if follows else path[0]])
    return torch.stack(path[::-1])


@reported("kaniblu/pytorch-bilstmcrf#1", TAGS, best_path)
def no_stop_score(fixed, emissions):
    """Viterbi leaves out the score of stopping"""
    return viterbi(emissions, stops=fixed)


@reported("keras-team/keras-contrib#343", TAGS, best_path)
def wrong_last_tag(fixed, emissions):
    """Viterbi starts back from the best way into tag 0"""
    return viterbi(emissions, last=torch.argmax if fixed else lambda z: (z + like(z, MOVES[:, 0])).argmax())


@reported("threelittlemonkeys/lstm-crf-pytorch#5", TAGS, best_path)
def stale_pointer(fixed, emissions):
    """Viterbi follows every pointer from the last tag"""
    return viterbi(emissions, follows=fixed)


@reported(
    "espnet/espnet#5900",
    "float[B 4 T] -> [B 4 T]",
    lambda x: layer_norm(x.swapaxes(1, 2)).swapaxes(1, 2),
    causal="T",
)
def statistics_over_time(fixed, x):
    """A causal model normalises over time"""
    return F.layer_norm(x.mT, [4]).mT if fixed else F.group_norm(x, 1)


def downsampled(x):
    padded = np.pad(x, [(0, 0), (2, 0)])
    return np.stack([padded[:, t : t + 3] @ weights(3) for t in range(0, x.shape[1], 2)], 1)


@reported("lucidrains/magvit2-pytorch#27", "float[B T] -> [B (T+1)//2]", downsampled, causal="T")
def downsampling_ahead(fixed, x):
    """A causal downsampling pads both sides"""
    return F.conv1d(
        F.pad(x, (2, 0) if fixed else (1, 1))[:, None], like(x, weights(3))[None, None], stride=2
    )[:, 0]


def summarised(x):
    earlier = [
        x[:, t // 16 * 16 - 16 : t // 16 * 16].mean(1) if t >= 16 else 0 * x[:, 0] for t in range(x.shape[1])
    ]
    return x + np.stack(earlier, 1)


@reported("karpathy/nanochat#844", "float[B T 4] -> [B T 4]", summarised, causal="T")
def chunk_summary(fixed, x):
    """Each position gets the mean of its own chunk of 16, once that is complete"""
    whole = x.shape[1] // 16
    means = x[:, : 16 * whole].unflatten(1, (whole, 16)).mean(2).repeat_interleave(16, 1)
    return x + F.pad(means, (0, 0, 16, 0) if fixed else (0, 0, 0, 16))[:, : x.shape[1]]


def top_two(x):
    return np.where((x[:, None] > x[..., None]).sum(-1) < 2, x, -np.inf)


@reported("kingoflolz/mesh-transformer-jax#164", "float[B C] -> [B C]", top_two)
def one_too_many(fixed, x):
    """Top-k keeps k + 1"""
    rank = (x[:, None] > x[..., None]).sum(-1)
    return x.masked_fill(rank >= 2 if fixed else rank > 2, -math.inf)


@reported("karpathy/minGPT#10", "float[B C>=2] -> [B C]", top_two)
def tiny_for_huge(fixed, x):
    """Top-k fills with 1e-10"""
    return x.masked_fill(x < x.topk(2).values[:, -1:], -math.inf if fixed else 1e-10)


def nucleus(x):
    p = special.softmax(x, -1)
    return ((p[:, None] > p[..., None]) * p[:, None]).sum(-1) < 0.8


@reported("aws-neuron/transformers-neuronx#46", "float[B C] -> [B C]", nucleus)
def short_of_p(fixed, x):
    """Top-p drops the token that crosses p"""
    p, order = x.softmax(-1).sort(descending=True)
    kept = p.cumsum(-1) - p < 0.8 if fixed else p.cumsum(-1) <= 0.8
    kept[:, 0] = True
    return kept.scatter(-1, order, kept)


def correlation(a, b):
    a, b = a - a.mean(), b - b.mean()
    return (a * b).sum() / ((a * a).sum() * (b * b).sum() + 1e-6) ** 0.5


@reported(
    "Lightning-AI/torchmetrics#444",
    "float[N], float[N] -> []",
    lambda a, b: correlation(stats.rankdata(a), stats.rankdata(b)),
)
def tied_ranks(fixed, a, b):
    """Spearman's correlation ranks ties one after another"""

    def ranks(x):
        shared = ((x[:, None] > x).sum(1) + (x[:, None] >= x).sum(1)) / 2
        return shared if fixed else x.argsort().argsort().float()

    return correlation(ranks(a), ranks(b))


@reported("Lightning-AI/torchmetrics#274", "float[N], float[N] -> []", correlation)
def single_sample(fixed, a, b):
    """Pearson's correlation raises on one sample"""
    a, b = (torch.cat([widened(x).flatten() if fixed else widened(x).squeeze()]) for x in (a, b))
    return correlation(a, b)
