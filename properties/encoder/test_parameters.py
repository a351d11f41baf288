"""The models' parameters: names, shapes, first values and counts."""

import math
from itertools import combinations

import numpy as np
from hypothesis import strategies as st

import encoder
from headcheck.oracles import encoder as oracle
from headcheck.properties.case import Case, for_all
from headcheck.properties.encoder.inputs import MODELS, SMALL, TINY, Settings, config, table, values, weights
from headcheck.properties.tolerances import Tolerance

# Every matrix has at least 4,096 values. The bounds below are then six standard errors or more.
WIDE = {"vocab": 65, "max_len": 64, "d_model": 64, "n_heads": 4, "d_ff": 80, "pad_id": 4}
# Each model, with the name of its head in the oracle.
KINDS = [
    ("Encoder", {}, None),
    ("MaskedLM", {}, "tied"),
    ("MaskedLM", {"tied": False}, "untied"),
    ("Classifier", {}, "classifier"),
]


def affine(**parts: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    found = {f"{name}.weight": shape for name, shape in parts.items()}
    return found | {f"{name}.bias": shape[:1] for name, shape in parts.items()}


def shapes(head: str | None) -> dict[str, tuple[int, ...]]:
    """For `SMALL`."""
    layer = affine(attn_norm=(8,), qkv=(24, 8), attn_out=(8, 8), ff_norm=(8,), ff_in=(12, 8), ff_out=(8, 12))
    body = {"tok_emb.weight": (11, 8), "pos_emb.weight": (7, 8), **affine(emb_norm=(8,), final_norm=(8,))}
    body |= {f"layers.{i}.{name}": shape for i in range(3) for name, shape in layer.items()}
    if head is None:
        return body
    tied = {**affine(transform=(8, 8), transform_norm=(8,)), "vocab_bias": (11,)}
    heads = {
        "tied": tied,
        "untied": {**tied, "decoder.weight": (11, 8)},
        "classifier": affine(pooler=(8, 8), output=(2, 8)),
    }
    return {f"encoder.{name}": shape for name, shape in body.items()} | heads[head]


def test_models_have_the_contract_parameters() -> None:
    """Each model keeps its config, and has exactly the contract's parameters, all trainable."""
    for kind, changes, head in KINDS:
        with Case(encoder) as case:
            case.run(f"config = {config(SMALL, **changes)}", f"model = encoder.{kind}(config=config)")
            case.holds("isinstance(model, torch.nn.Module)", "the model is a torch.nn.Module")
            case.holds("model.config == config", "the model keeps its config")
            case.run("state = model.state_dict(keep_vars=True)")
            if head:
                case.holds("isinstance(model.encoder, encoder.Encoder)", "its encoder is an Encoder")
            if head == "tied":
                case.run(f"again = state.pop('decoder.weight', {table(kind)})")
                case.holds(f"again is {table(kind)}", "a tied decoder is the token table itself")
            case.equal("{key: tuple(w.shape) for key, w in state.items()}", shapes(head))
            case.equal("[key for key in state if not model.get_parameter(key).requires_grad]", [])


def check_first_values(case: Case, key: str, n_layers: int, shape: tuple[int, ...]) -> None:
    w = f"model.get_parameter({key!r})"
    if len(shape) == 1:
        case.close(w, np.full(shape, key.endswith("norm.weight")))
        return
    if key.endswith("tok_emb.weight"):
        case.close(f"{w}[4]", np.zeros(64))
        w = f"{w}[torch.arange(65) != 4]"
    std = 0.02 / math.sqrt(2 * n_layers) if key.endswith(("attn_out.weight", "ff_out.weight")) else 0.02
    case.close(f"{w}.std()", std, Tolerance(rtol=0.07))
    case.close(f"{w}.mean()", 0.0, Tolerance(atol=0.1 * std))
    case.close(f"({w}.abs() < {w}.std()).double().mean()", 0.683, Tolerance(atol=0.045))  # uniform: 0.577
    case.holds(f"{w}.any(dim=1).all()", "only the token table's PAD row is zero")


@for_all(st.tuples(st.integers(0, 999), st.integers(1, 4)), (0, 1), (1, 3), share=0.04)
def test_models_start_with_residual_scaled_normal_weights(drawn: tuple[int, int]) -> None:
    """Biases start at 0, gains at 1, matrices as N(0, 0.02²); `attn_out` and `ff_out` over `sqrt(2 L)`."""
    seed, n_layers = drawn
    for kind, changes, head in KINDS:
        with Case(encoder) as case:
            arguments = config(WIDE, n_layers=n_layers, **changes) + (", 64" if kind == "Classifier" else "")
            case.run(f"torch.manual_seed({seed})", f"model = encoder.{kind}({arguments})")
            for key, shape in case.value("{key: w.shape for key, w in model.state_dict().items()}").items():
                if (key, head) != ("decoder.weight", "tied"):
                    check_first_values(case, key, n_layers, shape)


def test_models_draw_their_weights_from_the_global_generator() -> None:
    """Matrices are independent draws from torch's global generator."""
    for kind in MODELS:
        with Case(encoder) as case:
            model = f"encoder.{kind}({config(SMALL, tied=False)})"
            case.run("torch.manual_seed(1)", f"model = {model}", f"other = {model}")
            case.run("torch.manual_seed(1)", f"again = {model}")
            case.holds(f"{values('again')} == {values('model')}", "the same seed gives the same weights")
            matrices = [key for key, w in weights(case).items() if w.ndim == 2]
            case.run("start = lambda model, key: model.get_parameter(key)[0, :8].tolist()")
            case.equal(f"[key for key in {matrices} if start(model, key) == start(other, key)]", [])
            pairs = f"{list(combinations(matrices, 2))}"
            case.equal(f"[(a, b) for a, b in {pairs} if start(model, a) == start(model, b)]", [])


def test_count_parameters_of_the_default_config() -> None:
    """On the meta device, the default `MaskedLM` has 337,476,608 parameters and `Classifier` 337,443,842."""
    body = {"embeddings": 34_080_768, "layers": 302_309_376, "final_norm": 2_048}
    for kind, head, total in [("MaskedLM", 1_084_416, 337_476_608), ("Classifier", 1_051_650, 337_443_842)]:
        with Case(encoder) as case:
            for settings in (TINY, {}):  # a small one first, in case it takes real memory
                case.run(f"with torch.device('meta'):\n    model = encoder.{kind}({config(settings)})")
                case.holds("all(p.is_meta for p in model.parameters())", "no weight is allocated")
            case.equal(
                "encoder.count_parameters(model)", {**body, "head": head, "total": total, "trainable": total}
            )


SIZES = {name: st.integers(1, 5) for name in ("vocab", "max_len", "d_model", "n_layers", "d_ff")}


@for_all(st.fixed_dictionaries(SIZES), {name: SMALL[name] for name in SIZES}, share=0.2)
def test_count_parameters_counts_each_parameter_once(sizes: Settings) -> None:
    """`count_parameters` gives each part's count, a tied table once, the total, and what is trainable."""
    for kind, changes, head in KINDS:
        with Case(encoder) as case:
            expected = oracle.parameter_counts(head, **sizes)
            case.run(f"model = encoder.{kind}({config(sizes, n_heads=1, **changes)})")
            case.equal("encoder.count_parameters(model=model)", {**expected, "trainable": expected["total"]})
            norm = "model.final_norm" if kind == "Encoder" else "model.encoder.final_norm"
            case.run(f"{table(kind)}.requires_grad_(False)", f"{norm}.bias.requires_grad_(False)")
            trainable = expected["total"] - (sizes["vocab"] + 1) * sizes["d_model"]
            case.equal("encoder.count_parameters(model)", {**expected, "trainable": trainable})
