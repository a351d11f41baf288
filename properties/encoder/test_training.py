"""Gradients, dropout, checkpointing and the PAD row."""

from itertools import product

import numpy as np
from hypothesis import strategies as st

import encoder
from headcheck.oracles import encoder as oracle
from headcheck.properties.case import Case, for_all
from headcheck.properties.encoder.inputs import (
    CLOSE,
    IDS,
    MASK,
    SMALL,
    TINY,
    build,
    config,
    encoded,
    mlm_logits,
    table,
    weights,
)
from headcheck.properties.tolerances import Tolerance

DIFFERENCE = Tolerance(1e-6, 1e-6)  # a central difference in float64
CALLS = {
    "Encoder": "model(ids, mask)[torch.tensor(mask)]",
    "MaskedLM": "model(ids, mask, mask)",
    "Classifier": "model(ids, mask)",
}

# With two hidden units, dropout has few outcomes. The large eps keeps LayerNorm from flattening them to ±1.
PAIR = {**TINY, "d_model": 2, "n_heads": 1, "eps": 1.0}
DRAWS = 8000
# By the Dvoretzky-Kiefer-Wolfowitz bound, a correct sample is this far from its law once in 10¹¹ times.
SAMPLING = Tolerance(atol=0.04)

# What autograd keeps of the forward pass, in numbers. Weights do not count, and shared memory counts once.
KEPT = """def kept(model):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.detach()) or x, lambda x: x):
        model(ids, mask)
    sizes = {x.untyped_storage().data_ptr(): x.numel() for x in saved if x.is_floating_point()}
    own = {p.untyped_storage().data_ptr() for p in model.parameters()}
    return sum(size for place, size in sizes.items() if place not in own)"""

STEP = """def train(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=0.1)
    for positions in (None, mask):
        optimizer.zero_grad()
        model(ids, mask, positions).log_softmax(dim=-1)[..., [0, 4, 10]].sum().backward()
        optimizer.step()"""
ROUTES = {
    "deepcopy": "model = copy.deepcopy(model)",
    "pickle": "model = pickle.loads(pickle.dumps(model))",
    "torch.save": "file = io.BytesIO()\ntorch.save(model, file)\n"
    "model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)",
    "double": "model = model.double()",
    "load_state_dict": "state, model = model.state_dict(), encoder.MaskedLM(model.config)\n"
    "model.load_state_dict(state)",
    "load_mlm": "encoder.save_mlm(model, tmp / 'model')\nmodel = encoder.load_mlm(tmp / 'model').train()",
    "freeze": "model.requires_grad_(False)\nmodel(ids, mask)",
    "train": "train(model.requires_grad_(True))",
}


def test_models_gradients_are_the_slopes_of_their_results() -> None:
    """Gradients are the slopes of the formulas; a tied table learns from both of its uses."""
    for kind, tied in [("Encoder", True), ("MaskedLM", True), ("MaskedLM", False), ("Classifier", True)]:
        with Case(encoder, ids=IDS, mask=MASK) as case:
            build(case, kind, {**SMALL, "tied": tied})
            case.run(
                f"{CALLS[kind]}.sin().sum().backward()",
                "start = [(p, p.detach().clone(), p.detach().cos()) for p in model.parameters()]",
                f"next(way for p, w, way in start if p is {table(kind)})[4] = 0",
                "slope = sum((p.grad * way).sum() for p, w, way in start if p.grad is not None)",
                "def moved(step):\n"
                "    for p, w, way in start:\n"
                "        p.data.copy_(w + step * way)\n"
                f"    return {CALLS[kind]}.sin().sum()",
            )
            case.agree("slope", "(moved(1e-6) - moved(-1e-6)) / 2e-6", DIFFERENCE)


def check_narrow(case: Case, name: str) -> None:
    """The oracle lists every outcome, which would not end for a model that is wider or deeper than `PAIR`."""
    case.equal(f"len({name}.layers), {name}.tok_emb.weight.shape[1], len({name}.final_norm.bias)", (1, 2, 2))


def check_draws(case: Case, outcomes: oracle.Outcomes) -> None:
    """Each of `draws` is one of the outcomes, and they come as often as they should."""
    levels, place = np.unique(outcomes.values[:, 0].round(9), return_inverse=True)
    case.run(f"possible = np.array({levels.tolist()})", "gaps = abs(as_array(draws)[:, None] - possible)")
    case.holds("gaps.min(axis=1).max() < 1e-8", "every result can come from dropout in the contract's places")
    shares = f"np.bincount(gaps.argmin(axis=1), minlength={len(levels)}).cumsum() / {DRAWS}"
    case.close(shares, np.bincount(place, outcomes.chances).cumsum(), SAMPLING)


def test_Encoder_drops_in_the_contract_places() -> None:
    """In training, dropout acts on the embeddings, the attention probabilities and both branches' results."""
    for rate, attn_rate in [(0.0, 0.4), (0.3, 0.0), (0.3, 0.4)]:
        with Case(encoder) as case:
            build(case, "Encoder", {**PAIR, "dropout": rate, "attn_dropout": attn_rate})
            check_narrow(case, "model")
            outcomes = oracle.hidden_outcomes(weights(case), 5, rate=rate, attn_rate=attn_rate, eps=1)
            case.run("model.train()", f"ids = torch.full(({DRAWS}, 1), 5)")
            for call in ("model(ids)", "model(ids, ids > 0, True)[0]"):
                case.run(f"draws = {call}[:, 0, 0]")
                check_draws(case, outcomes)


def test_Encoder_drops_each_value_independently() -> None:
    """Dropout draws anew for each position, each query and key, and each call."""
    for rate, attn_rate, at_least in [(0.5, 0.0, 100), (0.0, 0.5, 6)]:
        with Case(encoder) as case:
            build(case, "Encoder", {**PAIR, "dropout": rate, "attn_dropout": attn_rate})
            case.run(
                "model.train().pos_emb.weight.data[1] = model.pos_emb.weight.data[0]",
                "ids = torch.full((1000, 2), 5)  # two positions that only dropout tells apart",
                "h, again = as_array(model(ids)), as_array(model(ids))",
            )
            # Each of two queries keeps none, one or both of two equal keys: 9 pairs, of which 6 are unequal.
            pairs = "{(a, b) for a, b in h[:, :, 0].round(9).tolist() if a != b}"
            case.holds(f"len({pairs}) >= {at_least}", "positions and keys are dropped independently")
            case.holds("(h != again).any()", "a second call draws anew")


def test_Classifier_drops_before_and_after_its_pooler() -> None:
    """In training, the logits are `output(drop(tanh(pooler(drop(h)))))`."""
    with Case(encoder) as case:
        build(case, "Classifier", PAIR)
        check_narrow(case, "model.encoder")
        case.run("model.encoder.final_norm.weight.data.zero_()  # so that h is its bias")
        case.run(f"draws = model.train()(torch.full(({DRAWS}, 1), 5))[:, 0]")
        found = weights(case)
        check_draws(case, oracle.class_outcomes(found, found["encoder.final_norm.bias"], rate=0.3))


def test_MaskedLM_has_no_dropout_in_its_head() -> None:
    """The MLM head has no dropout."""
    with Case(encoder, ids=IDS) as case:
        build(case, "MaskedLM", TINY)
        case.run("model.encoder.final_norm.weight.data.zero_()  # so that h is its bias")
        case.close("model.train()(ids)", mlm_logits(case, TINY, IDS, None), CLOSE)


def test_Encoder_attention_is_taken_before_its_dropout() -> None:
    """In training too, the probabilities are those before `attn_drop`."""
    for checkpointing in (False, True):
        settings = {**TINY, "dropout": 0.0, "checkpointing": checkpointing}
        with Case(encoder, ids=IDS) as case:
            build(case, "Encoder", settings)
            case.run("h, p = model.train()(ids, None, True)")
            case.close("p", encoded(case, settings, IDS, None).attention, CLOSE)


def test_Encoder_checkpointing_keeps_nothing_from_inside_a_layer() -> None:
    """With `checkpointing`, training keeps only what enters the branches; without it, the activations."""
    state, inner = IDS.size * 8, IDS.size * 400
    with Case(encoder, ids=IDS, mask=MASK) as case:
        case.run(KEPT)
        for name, n_layers, on in [("one", 1, True), ("three", 3, True), ("plain", 1, False)]:
            settings = config(SMALL, d_ff=400, n_layers=n_layers, checkpointing=on)
            case.run(f"{name} = kept(encoder.Encoder({settings}).train())")
        case.holds(f"one < {inner}", "nothing of the size [B, T, d_ff] is kept")
        case.holds(f"three - one <= {2 * 3 * state}", "a layer keeps at most three times [B, T, d]")
        case.holds(f"plain >= {inner}", "without checkpointing, the activations are kept")


@for_all(st.integers(0, 999), 0, share=0.04)
def test_Encoder_checkpointing_changes_no_result_or_gradient(seed: int) -> None:
    """From one seed, checkpointing changes no result or gradient, with dropout and frozen parts too."""
    for kind, frozen in [("MaskedLM", ()), ("Classifier", ("tok_emb", "pos_emb", "emb_norm"))]:
        with Case(encoder, ids=IDS, mask=MASK) as case:
            for name, checkpointing in [("plain", False), ("recomputed", True)]:
                build(case, kind, {**SMALL, "n_layers": 2, "checkpointing": checkpointing})
                case.run(
                    *(f"model.encoder.{part}.requires_grad_(False)" for part in frozen),
                    f"model.train()\ntorch.manual_seed({seed})\nresult = {CALLS[kind]}",
                    "result.sin().sum().backward()",
                    f"{name} = [result] + [p.grad for p in model.parameters() if p.grad is not None]",
                )
            case.agree("len(recomputed)", "len(plain)")
            flat = "torch.cat([x.flatten() for x in {}])"
            case.agree(flat.format("recomputed"), flat.format("plain"), CLOSE)


def test_Encoder_PAD_row_gets_no_gradient() -> None:
    """The PAD row's gradient is exactly zero, even where `pad_id` is a real token."""
    for (kind, call), pad_id, tied in product(CALLS.items(), (0, 4), (True, False)):
        if tied or kind == "MaskedLM":
            with Case(encoder, ids=IDS, mask=MASK) as case:
                build(case, kind, {**TINY, "pad_id": pad_id, "tied": tied})
                case.run(f"{call}.sin().sum().backward()")
                case.close(f"{table(kind)}.grad[{pad_id}]", np.zeros(8))
                case.holds(f"{table(kind)}.grad[{4 - pad_id}].all()", "another token's row gets a gradient")


@for_all(
    st.lists(st.sampled_from(list(ROUTES)), max_size=3),
    [],
    *([route] for route in ROUTES if route != "train"),
    ["train", "deepcopy"],
    ["train", "pickle"],
    ["freeze", "deepcopy"],
    ["freeze", "torch.save", "double"],
    share=0.2,
)
def test_MaskedLM_PAD_row_stays_zero_through_training(routes: list[str]) -> None:
    """The PAD row stays zero and the head tied, also in a copied, pickled, converted or loaded model."""
    with Case(encoder, ids=IDS, mask=MASK) as case:
        if "load_mlm" in routes:
            case.make_folder()
        case.run("import copy, io, pickle", STEP, f"model = encoder.MaskedLM({config(TINY)})")
        case.run(*(ROUTES[route] for route in routes))
        case.run(f"before = {table('MaskedLM')}.detach().clone()", ROUTES["train"])
        case.close(f"{table('MaskedLM')}[4]", np.zeros(8))
        case.equal(f"({table('MaskedLM')} != before).any(dim=1).sum().item()", 10)
        case.close("model.double().eval()(ids)", mlm_logits(case, TINY, IDS, None), CLOSE)
