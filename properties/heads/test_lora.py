"""`lora_classifier`, and the blocks under it."""

from itertools import product

import numpy as np
import torch
from hypothesis import strategies as st

import heads
from headcheck.oracles import heads as oracle
from headcheck.properties.case import Case, for_all
from headcheck.properties.heads.inputs import BERT, GPT, TOKENS, each_head
from headcheck.properties.strategies import normal, seeds
from headcheck.properties.tolerances import through_layers

CLOSE = through_layers(torch.float64)
TRAINABLE = "sorted(name for name, p in {}.named_parameters() if p.requires_grad)"
ADAPTED = "[name for name, module in {}.named_modules() if isinstance(module, heads.LoRALinear)]"
# A backbone in miniature, whose own modules have the names of heads.
SMALL = (
    "torch.nn.ModuleDict({name: torch.nn.Linear(4, 4) for name in "
    "['v_proj', 'k_proj', 'q_proj', 'classifier', 'score']})"
)
SMALL_CLF = f"widen(heads.SequenceClassifier({SMALL}, 4, 3).double())"
MLP = (
    "widen(torch.nn.Sequential(torch.nn.Linear(5, 4), torch.nn.LayerNorm(4), "
    "torch.nn.Sequential(torch.nn.Linear(4, 6, bias=False), torch.nn.Linear(6, 3))).double())"
)
EVERY_LINEAR = "lambda name, module: isinstance(module, torch.nn.Linear)"
DELTA = "{0}.lora_B.weight @ {0}.lora_A.weight"


def adapters(*names: str) -> list[str]:
    return sorted(f"{name}.lora_{part}.weight" for name in names for part in "AB")


def test_lora_classifier_adapts_queries_and_values() -> None:
    """The default target is each Linear under `backbone.` whose name ends in `.q_proj` or `.v_proj`."""
    expected = [f"backbone.layers.{i}.attn.{part}_proj" for i in (0, 1) for part in "qv"]
    for backbone in (BERT, GPT):
        with Case(heads) as case:
            case.run(f"clf = heads.SequenceClassifier({backbone}, 8, 3)")
            case.run("names = heads.lora_classifier(clf, 2, 4)")
            case.equal("sorted(names)", expected)
            case.equal(f"sorted({ADAPTED.format('clf')})", expected)


def test_lora_classifier_default_target_is_exact() -> None:
    """The default target is each Linear under `backbone.` whose name ends in `.q_proj` or `.v_proj`."""
    with Case(heads) as case:
        case.run(
            "def linears(*names):\n    return torch.nn.ModuleDict({n: torch.nn.Linear(4, 4) for n in names})",
            "backbone = linears('q_proj', 'qkv_proj', 'seq_proj', 'v_proj_out', 'k_proj', 'query')",
            "backbone['v_proj'] = linears('inner')",
            "backbone['deep'] = linears('v_proj')",
            "clf = heads.SequenceClassifier(backbone, 4, 3)",
            "clf.backbone_copy = linears('q_proj')",
            "clf.teacher = torch.nn.ModuleDict({'backbone': linears('v_proj')})",
        )
        case.equal("heads.lora_classifier(clf, 2, 4)", ["backbone.q_proj", "backbone.deep.v_proj"])


def test_lora_classifier_returns_names_in_module_order() -> None:
    """`lora_classifier` returns the adapted names in module order."""
    with Case(heads) as case:
        case.run(
            "def layer():\n"
            "    return torch.nn.ModuleDict({name: torch.nn.Linear(2, 2) for name in ['v_proj', 'q_proj']})",
            "backbone = torch.nn.ModuleDict({name: layer() for name in 'bca'})",
        )
        expected = [f"backbone.{layer}.{part}_proj" for layer in "bca" for part in "vq"]
        case.equal("heads.lora_classifier(heads.SequenceClassifier(backbone, 2, 3), 1, 1)", expected)


def test_lora_classifier_trains_exactly_the_adapters_and_the_head() -> None:
    """Afterwards exactly the adapters and all of the head (`classifier`, or `score`) require grad."""
    for model, frozen in product(each_head(SMALL, 4), ["", ".requires_grad_(False)"]):
        own = ["score.weight"] if "Reward" in model else ["classifier.bias", "classifier.weight"]
        with Case(heads) as case:
            case.run(f"clf = {model}{frozen}", "heads.lora_classifier(clf, 2, 4)")
            case.equal(TRAINABLE.format("clf"), adapters("backbone.q_proj", "backbone.v_proj") + own)


def test_lora_classifier_uses_the_given_target() -> None:
    """`lora_classifier` calls `inject_lora` with the target that it is given."""
    with Case(heads) as case:
        case.run(f"clf = {SMALL_CLF}", "wanted = clf.backbone['k_proj']")
        case.run("target = lambda name, module: name == 'backbone.k_proj' and module is wanted")
        case.equal("heads.lora_classifier(clf, 2, 4, target)", ["backbone.k_proj"])
    with Case(heads) as case:
        case.run(f"clf = {SMALL_CLF}", "heads.lora_classifier(clf, 2, 4, lambda name, _: 'k_proj' in name)")
        own = ["classifier.bias", "classifier.weight"]
        case.equal(TRAINABLE.format("clf"), adapters("backbone.k_proj") + own)
    with Case(heads) as case:
        case.run(
            f"clf = {SMALL_CLF}", "names = heads.lora_classifier(clf, 2, 4, lambda n, _: n == 'classifier')"
        )
        case.equal("names", ["classifier"])
        case.holds(
            "all(p.requires_grad for p in clf.classifier.parameters())", "all of the head requires grad"
        )


def test_lora_classifier_refuses_a_target_that_matches_nothing() -> None:
    """`lora_classifier` calls `inject_lora`, which refuses a target that matches nothing."""
    with Case(heads) as case:
        case.refuses(f"heads.lora_classifier({SMALL_CLF}, 2, 4, lambda name, module: False)")
        case.refuses("heads.lora_classifier(heads.RewardHead(FixedEncoder(torch.ones(1, 1, 4)), 4), 2, 4)")


def test_lora_classifier_passes_on_r_and_alpha() -> None:
    """The adapters have rank `r` and are scaled by `alpha / r`."""
    for r, alpha in [(2, 5), (3, 1.5), (1, 1)]:
        with Case(heads, x=torch.tensor(normal(0, 2, 4))) as case:
            case.run(f"clf = {SMALL_CLF}", "before = clf.backbone['q_proj'](x)")
            case.run(f"heads.lora_classifier(clf, {r}, {alpha})", "layer = clf.backbone['q_proj']")
            case.equal("tuple(layer.lora_A.weight.shape), tuple(layer.lora_B.weight.shape)", ((r, 4), (4, r)))
            case.run(f"start = {DELTA.format('layer')}", "widen(layer.lora_B)")
            change = f"{alpha} / {r} * x @ ({DELTA.format('layer')} - start).T"
            case.agree("layer(x) - before", change, CLOSE)


def test_lora_classifier_passes_on_init() -> None:
    """`lora_classifier` calls `inject_lora` with the `init` that it is given."""
    for options in (", init='pissa'", ", init='default'", ""):
        with Case(heads) as case:
            case.run(
                f"clf = {SMALL_CLF}", f"twin = {SMALL_CLF}", f"heads.lora_classifier(clf, 2, 4{options})"
            )
            case.run(f"heads.inject_lora(twin, lambda name, _: name.endswith('q_proj'), 2, 4{options})")
            case.agree(DELTA.format("clf.backbone.q_proj"), DELTA.format("twin.backbone.q_proj"), CLOSE)


def test_lora_classifier_seeds_the_adapters() -> None:
    """Equal seeds give equal initial weights, different seeds different ones; `None` is a fixed default."""
    for call in [
        "lora_classifier(clf, 2, 4",
        "inject_lora(clf, lambda name, _: name.endswith('q_proj'), 2, 4",
    ]:
        with Case(heads) as case:
            case.run(
                "def weights(rng):\n"
                f"    clf = {SMALL_CLF}\n"
                f"    heads.{call}, rng=rng)\n"
                "    return [p.tolist() for p in clf.backbone.parameters()]"
            )
            case.holds("weights(0) == weights(0) == weights(heads.PCG32(0))", "equal seeds, equal adapters")
            case.holds("weights(None) == weights(None)", "the default is fixed")
            case.holds("weights(0) != weights(1) != weights(2)", "different seeds, different adapters")
            case.holds("weights(heads.PCG32(1)) == weights(1)", "an int is a seed for a PCG32")


def test_lora_classifier_leaves_the_logits_unchanged() -> None:
    """Outputs are unchanged at first, for `init="pissa"` too."""
    for init in ("default", "pissa"):
        with Case(heads, ids=TOKENS.ids) as case:
            case.run(f"clf = widen(heads.SequenceClassifier({BERT}, 8, 3).double()).eval()")
            case.run("before, _ = clf(ids)", f"heads.lora_classifier(clf, 2, 5, init={init!r})")
            case.agree("clf.eval()(ids)[0]", "before", CLOSE)


def test_lora_classifier_then_training_moves_only_adapters_and_head() -> None:
    """Exactly the adapters and the head require grad, and training updates the parameters that do."""
    with Case(heads, ids=TOKENS.ids, mask=TOKENS.mask) as case:
        case.run(
            f"clf = widen(heads.SequenceClassifier({BERT}, 8, 3, 'mean'))",
            "names = heads.lora_classifier(clf, 2, 4)",
            "before = {name: p.clone() for name, p in clf.named_parameters()}",
            "heads.train_classifier(clf, ids, [0, 1, 2], 3, 4, 0.01, 0, mask)",
            "moved = sorted(name for name, p in clf.named_parameters() if not torch.equal(p, before[name]))",
        )
        names = [f"backbone.layers.{i}.attn.{part}_proj" for i in (0, 1) for part in "qv"]
        case.equal("moved", [*adapters(*names), "classifier.bias", "classifier.weight"])


def test_inject_lora_freezes_and_swaps_the_targets() -> None:
    """`inject_lora` freezes the model and swaps each Linear for which `target(name, module)` holds."""
    for target, names in [
        ("lambda name, module: True", ["0", "2.0", "2.1"]),
        ("lambda n, m: n == '2.1'", ["2.1"]),
    ]:
        for init in ("default", "pissa"):
            with Case(heads) as case:
                case.run(f"model = {MLP}", f"names = heads.inject_lora(model, {target}, 2, 4, {init!r})")
                case.equal("names", names)
                case.equal(ADAPTED.format("model"), names)
                case.equal(TRAINABLE.format("model"), adapters(*names))


def test_inject_lora_refuses_a_target_that_matches_nothing() -> None:
    """`inject_lora` refuses a target that matches nothing."""
    with Case(heads) as case:
        case.refuses(f"heads.inject_lora({MLP}, lambda name, module: False, 2, 4)")
        case.refuses(f"heads.inject_lora({MLP}, lambda name, module: name == '1', 2, 4)")


ADAPTERS = st.tuples(st.integers(1, 3), st.sampled_from([1.0, 0.5, 8.0]), seeds())


@for_all(ADAPTERS, (2, 5.0, 0), (3, 1.0, 1), share=0.2)
def test_inject_lora_leaves_outputs_unchanged_at_first(adapter: tuple[int, float, int]) -> None:
    """Outputs are unchanged at first, for `init="pissa"` too."""
    r, alpha, seed = adapter
    for init in ("default", "pissa"):
        with Case(heads, x=torch.tensor(normal(seed, 2, 5))) as case:
            case.run(f"model = {MLP}", "before = model(x)")
            case.run(f"heads.inject_lora(model, {EVERY_LINEAR}, {r}, {alpha}, {init!r}, {seed})")
            case.agree("model(x)", "before", CLOSE)


@for_all(ADAPTERS, (2, 5.0, 0), (3, 1.0, 1), share=0.2)
def test_LoRALinear_is_scaled_by_alpha_over_r(adapter: tuple[int, float, int]) -> None:
    """A `LoRALinear` has `lora_A.weight` and `lora_B.weight`, scaled by `alpha / r`."""
    r, alpha, seed = adapter
    x, A, B = normal(seed, 2, 5), normal(seed + 1, r, 5), normal(seed + 2, 4, r)
    with Case(heads, x=torch.tensor(x), A=torch.tensor(A), B=torch.tensor(B)) as case:
        case.run(f"model = {MLP}")
        weight, bias = case.value("as_array(model[0].weight), as_array(model[0].bias)")
        case.run(
            f"heads.inject_lora(model, {EVERY_LINEAR}, {r}, {alpha})",
            "model[0].lora_A.weight.data.copy_(A)",
            "model[0].lora_B.weight.data.copy_(B)",
        )
        case.close("model[0](x)", oracle.lora_forward(x, weight, bias, A, B, alpha), CLOSE)


def test_merge_lora_folds_adapters_into_frozen_linears() -> None:
    """`merge_lora` folds the adapters into plain, frozen Linears, in place."""
    for init in ("default", "pissa"):
        with Case(heads, x=torch.tensor(normal(0, 2, 5))) as case:
            case.run(
                f"model = {MLP}",
                "keys = sorted(model.state_dict())",
                f"heads.inject_lora(model, {EVERY_LINEAR}, 2, 5, {init!r})",
                "before = widen(model, seed=1)(x)",
                "model[1].weight.requires_grad_()",
                "heads.merge_lora(model)",
            )
            case.agree("model(x)", "before", CLOSE)
            case.equal(ADAPTED.format("model"), [])
            case.holds("type(model[0]) is type(model[2][1]) is torch.nn.Linear", "plain Linears")
            case.holds("sorted(model.state_dict()) == keys", "the state dict has its first keys again")
            case.equal(TRAINABLE.format("model"), ["1.weight"])


def test_trainable_fraction_counts_parameters() -> None:
    """`trainable_fraction` is trainable over all parameters."""
    with Case(heads) as case:
        case.run("model = torch.nn.Sequential(torch.nn.Linear(5, 4), torch.nn.Linear(4, 2))")
        case.run("model.register_buffer('not_a_parameter', torch.ones(9))")
        case.close("heads.trainable_fraction(model)", 1.0)
        case.run("model[0].weight.requires_grad_(False)")
        case.close("heads.trainable_fraction(model)", np.float64(14) / 34, CLOSE)
        case.close("heads.trainable_fraction(model.requires_grad_(False))", 0.0)
