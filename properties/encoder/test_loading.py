"""`load_encoder` and `Classifier.from_pretrained`."""

import numpy as np

import encoder
from headcheck.properties.case import Case
from headcheck.properties.encoder.inputs import SMALL, TINY, build, config, refuses_naming, values
from headcheck.properties.tolerances import Tolerance

LAST = "layers.0.ff_out.bias"
# A line that spoils `state`, and the key at fault.
MISMATCHES = [
    (f"del state['encoder.{LAST}']", LAST),
    ("state['encoder.layers.1.qkv.bias'] = torch.zeros(24)", "layers.1.qkv.bias"),
]
MISSHAPEN = [
    (f"state['encoder.{LAST}'] = torch.zeros(1)", LAST),
    ("state['encoder.pos_emb.weight'] = torch.zeros(8, 7)", "pos_emb.weight"),
]


def prepare(case: Case) -> None:
    build(case, "MaskedLM", TINY, "source", "float")
    case.run("state = dict(source.state_dict())", f"target = encoder.Encoder({config(TINY)})")


def check_copy(case: Case, name: str) -> None:
    case.holds(f"{values(name)} == {values('source.encoder')}", "the encoder has the source's weights")
    case.run(f"before = {values('source')}", f"for p in {name}.parameters():\n    p.data += 1")
    case.holds(f"{values('source')} == before", "the weights are copies")


def test_load_encoder_copies_what_is_under_the_prefix() -> None:
    """`load_encoder` copies the tensors whose keys start with `prefix`, and ignores the other keys."""
    for change, arguments in [
        ("state['old.encoder.final_norm.bias'] = state['encoders'] = torch.ones(8)", "target, state"),
        ("state = source.encoder.state_dict()", "target, state, ''"),
        (
            "state = {'a.' + key: w for key, w in state.items()}",
            "encoder=target, state=state, prefix='a.encoder.'",
        ),
    ]:
        with Case(encoder) as case:
            prepare(case)
            case.run(change, "keys = list(state)", "parameters = list(target.parameters())")
            case.run(f"missing, unexpected = encoder.load_encoder({arguments})")
            case.equal("missing, unexpected", ([], []))
            case.holds("list(state) == keys", "the dict is left as it was")
            case.holds(
                "all(a is b for a, b in zip(parameters, target.parameters()))",
                "the values are copied into the encoder's own parameters",
            )
            check_copy(case, "target")


def test_load_encoder_refuses_a_mismatch_and_changes_nothing() -> None:
    """A wrong shape and, if strict, a missing or unexpected key are refused by name; nothing is loaded."""
    faults = [(*fault, "") for fault in MISMATCHES + MISSHAPEN]
    faults += [(*fault, ", strict=False") for fault in MISSHAPEN]
    for change, key, strict in [*faults, ("state = source.encoder.state_dict()", ".", "")]:
        with Case(encoder) as case:
            prepare(case)
            case.run(change, f"before = {values('target')}")
            refuses_naming(case, f"encoder.load_encoder(target, state{strict})", repr(key))
            case.holds(f"{values('target')} == before", "the encoder is left as it was")


def test_load_encoder_reports_a_mismatch_when_not_strict() -> None:
    """Without `strict`, it loads what fits, and returns the missing and the unexpected keys, sorted."""
    missing = ["emb_norm.bias", "final_norm.weight", "layers.0.qkv.weight", "tok_emb.weight"]
    with Case(encoder, missing=missing) as case:
        prepare(case)
        case.run(
            "for key in missing:\n    del state['encoder.' + key]",
            "state |= {'encoder.' + key: torch.ones(1) for key in ('z', 'b', 'encoder.a', 'c')}",
            f"before = {values('target')}",
            "found = encoder.load_encoder(target, state, 'encoder.', False)",
        )
        case.equal("tuple(found)", (missing, ["b", "c", "encoder.a", "z"]))
        case.holds(
            f"{values('target')} == {values('source.encoder')} | {{key: before[key] for key in missing}}",
            "what fits is loaded, and the rest is kept",
        )


def test_Classifier_from_pretrained_copies_the_encoder() -> None:
    """`from_pretrained` gives a new classifier with a fresh head, and a copy of the source's encoder."""
    other = config(TINY, dropout=0.0, attn_dropout=0.0, tied=False, checkpointing=True)
    for arguments, n_classes, expected in [
        ("source", 2, "source.config"),
        ("state, 5, source.config", 5, "source.config"),
        (f"source=source, n_classes=3, config={other}", 3, other),
    ]:
        with Case(encoder) as case:
            prepare(case)
            case.run(f"model = encoder.Classifier.from_pretrained({arguments})")
            case.holds("isinstance(model, encoder.Classifier)", "the result is a Classifier")
            case.holds(f"model.config == model.encoder.config == {expected}", "it has the config")
            case.equal("model.n_classes, tuple(model.output.weight.shape)", (n_classes, (n_classes, 8)))
            case.close("model.pooler.weight.std()", 0.02, Tolerance(rtol=0.6))
            case.close("model.pooler.bias", np.zeros(8))
            case.holds("all(p.requires_grad for p in model.parameters())", "every parameter is trainable")
            check_copy(case, "model.encoder")


def test_Classifier_from_pretrained_is_strict() -> None:
    """`from_pretrained` refuses a state dict that does not fit, or that comes without a config."""
    for change, _ in MISMATCHES + MISSHAPEN:
        with Case(encoder) as case:
            prepare(case)
            case.refuses("encoder.Classifier.from_pretrained(state)")
            case.run(change)
            case.refuses("encoder.Classifier.from_pretrained(state, config=source.config)")


def test_Classifier_from_pretrained_refuses_another_architecture() -> None:
    """For a source model, a config whose sizes, `eps` or `pad_id` differ is refused."""
    with Case(encoder) as case:
        prepare(case)
        for name in ("n_heads", "eps", "pad_id", "vocab", "max_len", "d_model", "n_layers", "d_ff"):
            changed = config(TINY, **{name: SMALL[name] * 2})
            case.refuses(f"encoder.Classifier.from_pretrained(source, 2, {changed})")
