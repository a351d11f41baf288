"""What the module exports, and what all the heads have in common."""

from itertools import product

import torch
from hypothesis import strategies as st

import heads
from headcheck.properties.case import Case, for_all
from headcheck.properties.heads.inputs import BERT, FIXED, each_head
from headcheck.properties.signatures import check_signatures

FORWARD = "self, ids, token_type_ids=None, attn_mask=None, labels=None"
SIGNATURES = {
    "hidden_states": "backbone, ids, token_type_ids=None, attn_mask=None",
    "pool": "h, attn_mask, how",
    "SequenceClassifier": "backbone, d_model, n_classes, pool='cls', dropout=0.0, rng=None",
    "SequenceClassifier.forward": FORWARD,
    "TokenClassifier": "backbone, d_model, n_labels, dropout=0.0, rng=None",
    "TokenClassifier.forward": FORWARD,
    "RewardHead": "backbone, d_model, rng=None",
    "RewardHead.forward": "self, ids, attn_mask=None",
    "pairwise_reward_loss": "r_chosen, r_rejected",
    "lora_classifier": "clf, r, alpha, target=None, init='default', rng=None",
    "train_classifier": "clf, ids, labels, steps, batch_size, lr, rng, attn_mask=None, weight_decay=0.0",
    "predict": "clf, ids, attn_mask=None, batch_size=64",
    "save_classifier": "clf, dir, arch, tokenizer='file', labels=()",
    "load_classifier": "dir",
    "fit_linear_head": "embeddings, labels, classes, l2, iters=50, threshold=0.5",
    "head_probs": "head, embeddings",
    "head_metrics": "head, embeddings, labels",
    "export_linear_head": "head, embedding_model, path, metrics=None",
    "load_linear_head": "path",
    "PCG32": "seed, seq=54",
    "BertConfig": "vocab, max_len, d_model, n_heads, n_layers, d_ff, dropout=0.0",
    "BertEncoder": "config, rng=None",
    "BertEncoder.forward": "self, ids, token_type_ids=None, attn_mask=None",
    "GPTConfig": "vocab, n_ctx, d_model, n_heads, n_layers, d_ff",
    "GPT": "config, rng=None",
    "inject_lora": "model, target, r, alpha, init='default', rng=None",
    "merge_lora": "model",
    "trainable_fraction": "model",
    "logistic_regression_fit": "X, y, l2, iters=50",
    "logistic_predict_proba": "X, w",
    "roc_auc": "scores, labels",
    "ece": "probs, labels, bins=15",
}
WEIGHTS = (
    "def weights(rng):\n    model = {}\n    return [p.tolist() for _, p in sorted(model.named_parameters())]"
)
SEEDED_HEADS = each_head("FixedEncoder(torch.ones(1, 1, 4))", 4, ", rng=rng")


def test_heads_exports_POOLS_and_ARCHS() -> None:
    """The module exports `POOLS = ("cls", "mean", "last")` and `ARCHS = ("bert", "electra", "gpt")`."""
    with Case(heads) as case:
        case.equal("heads.POOLS", ("cls", "mean", "last"))
        case.equal("heads.ARCHS", ("bert", "electra", "gpt"))


def test_heads_functions_have_the_contract_signatures() -> None:
    """The module exports the contract's names, with its parameters in its order and its defaults."""
    check_signatures(heads, SIGNATURES)


def test_heads_keep_their_backbone_and_d_model() -> None:
    """Each head is a `torch.nn.Module` that keeps its backbone as `.backbone`, and `.d_model`."""
    for model in each_head("backbone", 8):
        with Case(heads) as case:
            case.run(
                f"backbone = widen({BERT})",
                "next(backbone.parameters()).requires_grad_(False)",
                "def state():\n    return [(p.tolist(), p.requires_grad) for p in backbone.parameters()]",
                "before = state()",
                f"clf = {model}",
            )
            case.holds("isinstance(clf, torch.nn.Module)", "the head is a torch.nn.Module")
            case.holds("clf.backbone is backbone", "the head keeps the very backbone that it was given")
            case.holds(
                "dict(clf.named_children()).get('backbone') is backbone", "the backbone is a submodule"
            )
            case.holds("state() == before", "the backbone's parameters are as they were")
            case.equal("clf.d_model", 8)
            own = ["score.weight"] if "Reward" in model else ["classifier.bias", "classifier.weight"]
            trained = "sorted(n for n, p in clf.named_parameters() if p.requires_grad)"
            case.equal(f"[name for name in {trained} if not name.startswith('backbone.')]", own)


def test_heads_refuse_d_model_below_one() -> None:
    """Each head refuses `d_model < 1`."""
    with Case(heads, h=torch.ones(1, 1, 1)) as case:
        for model in each_head(FIXED, 0) + each_head(FIXED, -1):
            case.refuses(model)
        for model in each_head(FIXED, 1):
            case.equal(f"{model}.d_model", 1)


@for_all(st.integers(0, 2**64 - 1), 0, 7, share=0.2)
def test_heads_equal_seeds_give_equal_weights(seed: int) -> None:
    """`rng` is a `PCG32` or an int seed for one, and equal seeds give equal initial weights."""
    for model, other in product(SEEDED_HEADS, ["seed", "heads.PCG32(seed)"]):
        with Case(heads, seed=seed) as case:
            case.run(WEIGHTS.format(model), "first = weights(seed)", "torch.rand(3)")
            case.holds(f"weights({other}) == first", "the same seed gives the same weights")


def test_heads_default_rng_is_fixed() -> None:
    """An `rng` of `None` is a fixed default."""
    for model in SEEDED_HEADS:
        with Case(heads) as case:
            case.run(WEIGHTS.format(model), "first = weights(None)", "torch.rand(3)")
            case.holds("weights(None) == first", "the default gives the same weights each time")


def test_heads_different_seeds_give_different_weights() -> None:
    """Different seeds give different initial weights."""
    seeds = [0, 1, 2, 3, 42, 257, 2**16 + 1, 2**32 + 1]
    for model, rng in product(SEEDED_HEADS, ["seed", "heads.PCG32(seed)"]):
        with Case(heads, seeds=seeds) as case:
            case.run(WEIGHTS.format(model))
            case.equal(f"len({{str(weights({rng})) for seed in seeds}})", len(seeds))
