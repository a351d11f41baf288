"""`save_classifier` and `load_classifier`."""

from itertools import product
from typing import Any

import torch
from hypothesis import strategies as st

import heads
from headcheck.properties.case import Case, for_all
from headcheck.properties.heads.inputs import POOLS, TOKENS
from headcheck.properties.strategies import seeds
from headcheck.properties.tolerances import through_layers

ARCHS = ("bert", "electra", "gpt")
SIZES = {"vocab": 11, "d_model": 8, "n_heads": 4, "n_layers": 1, "d_ff": 12}
CONFIGS: dict[str, dict[str, Any]] = {
    "bert": SIZES | {"max_len": 7, "dropout": 0.25},
    "electra": SIZES | {"max_len": 5, "dropout": 0.5, "n_heads": 2},
    "gpt": SIZES | {"n_ctx": 7},
}
STORED = "json.loads((tmp / 'config.json').read_bytes())"
REWRITE = "(tmp / 'config.json').write_text(json.dumps(stored))"
OPEN_WEIGHTS = [
    "from safetensors import safe_open",
    "with safe_open(tmp / 'model.safetensors', 'pt') as file:\n"
    "    metadata, saved = file.metadata(), {name: file.get_tensor(name).clone() for name in file.keys()}",
]


def start(case: Case, arch: str = "bert", how: str = "mean", n_classes: int = 3, seed: int = 0) -> None:
    kind, config = ("GPT", "GPTConfig") if arch == "gpt" else ("BertEncoder", "BertConfig")
    case.make_folder()
    case.run(
        f"backbone = heads.{kind}(heads.{config}(**{CONFIGS[arch]}))",
        f"clf = widen(heads.SequenceClassifier(backbone, 8, {n_classes}, {how!r}, dropout=0.3), {seed})",
    )


def config(arch: str, how: str, labels: list[str], tokenizer: str = "file") -> dict[str, Any]:
    head = {"kind": "sequence", "n_classes": len(labels), "pool": how, "d_model": 8, "labels": labels}
    return {
        "tl_arch": arch,
        "tl_tokenizer": tokenizer,
        "tl_format": 1,
        "tl_backbone": CONFIGS[arch],
        "tl_head": head,
    }


def check_weights(case: Case, saved: str, expected: str) -> None:
    case.equal(f"sorted(set({saved}) ^ set({expected}))", [])
    differing = f"[name for name, value in {expected}.items() if not torch.equal({saved}[name], value)]"
    case.equal(f"{{value.dtype for value in {saved}.values()}}", {torch.float32})
    case.equal(differing, [])


def test_save_classifier_writes_the_config() -> None:
    """`config.json` records the arch, the tokenizer, the format, the backbone's config and the head."""
    for arch, how, n_classes in zip(ARCHS, POOLS, (2, 3, 11), strict=True):
        with Case(heads) as case:
            start(case, arch, how, n_classes)
            case.run(f"heads.save_classifier(clf, tmp, {arch!r})", f"stored = {STORED}")
            case.equal("stored", config(arch, how, [str(k) for k in range(n_classes)]))
            numbers = "stored['tl_format'], stored['tl_head']['n_classes'], stored['tl_head']['d_model']"
            case.equal(f"[type(number).__name__ for number in ({numbers})]", ["int"] * 3)


def test_save_classifier_records_labels_and_tokenizer() -> None:
    """The labels are stored as given, and `tokenizer` is only a recorded name."""
    labels = ["Très bien", 'so "so"', "悪い"]
    with Case(heads, labels=labels) as case:
        start(case)
        for given, tokenizer in [("labels", "byte"), ("tuple(labels)", "Org/Word-Piece"), ("labels", "file")]:
            case.run(f"heads.save_classifier(clf, tmp, 'bert', {tokenizer!r}, {given})")
            case.equal(STORED, config("bert", "mean", labels, tokenizer))
            case.equal("(tmp / 'tokenizer.json').exists()", False)
            case.run("_, config = heads.load_classifier(tmp)")
            case.equal("config", config("bert", "mean", labels, tokenizer))
        case.unchanged("labels")


def test_save_classifier_writes_the_state_dict_in_float32() -> None:
    """`model.safetensors` holds the state dict in float32, with the format and the arch as metadata."""
    dtypes = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
    for arch, dtype in zip([*ARCHS, "bert"], dtypes, strict=True):
        with Case(heads) as case:
            start(case, arch)
            case.run(
                f"widen(clf.to({dtype})).backbone.requires_grad_(False)",
                "expected = {name: value.float().clone() for name, value in clf.state_dict().items()}",
                f"heads.save_classifier(clf, tmp, {arch!r})",
                *OPEN_WEIGHTS,
            )
            case.equal("metadata", {"format": "tinyllm", "tl_arch": arch})
            check_weights(case, "saved", "expected")


def test_save_classifier_leaves_the_weights_alone() -> None:
    """No function changes the arrays it is given."""
    with Case(heads) as case:
        start(case)
        case.run(
            "before = [p.tolist() for p in widen(clf.double()).parameters()]",
            "heads.save_classifier(clf, tmp, 'bert')",
        )
        case.equal("{p.dtype for p in clf.parameters()}", {torch.float64})
        case.holds("[p.tolist() for p in clf.parameters()] == before", "the weights are as they were")


def test_save_classifier_creates_the_directory() -> None:
    """`save_classifier` creates `dir`, given as `str` or `Path`."""
    with Case(heads) as case:
        start(case)
        for folder in ("tmp / 'new'", "str(tmp / 'v1.0')", "tmp / 'runs' / 'first'"):
            case.run(f"heads.save_classifier(clf, {folder}, 'bert')")
            for name in ("config.json", "model.safetensors"):
                case.equal(f"Path({folder}, {name!r}).is_file()", True)
            case.equal(f"heads.load_classifier({folder})[0].n_classes", 3)


def test_save_classifier_writes_again_beside_the_callers_tokenizer() -> None:
    """`save_classifier` writes its two files; `tokenizer.json` is the caller's to put in the directory."""
    with Case(heads) as case:
        start(case)
        case.run(
            "(tmp / 'tokenizer.json').write_text('{\"mine\": 1}')",
            "heads.save_classifier(clf, tmp, 'bert', labels=['a long name', 'another', 'a third'])",
            "heads.load_classifier(tmp)",
            "heads.save_classifier(widen(clf, seed=1), tmp, 'bert')",
            *OPEN_WEIGHTS,
        )
        case.equal("(tmp / 'tokenizer.json').read_text()", '{"mine": 1}')
        case.equal(STORED, config("bert", "mean", ["0", "1", "2"]))
        check_weights(case, "saved", "clf.state_dict()")
        check_weights(case, "heads.load_classifier(tmp)[0].state_dict()", "clf.state_dict()")


def test_save_classifier_refuses_an_unknown_arch() -> None:
    """`save_classifier` refuses an unknown arch."""
    for arch, unknown in [("bert", ["t5", "", "BERT", "roberta", "ber"]), ("gpt", ["gpt2"])]:
        with Case(heads) as case:
            start(case, arch)
            for name in unknown:
                call = "heads.save_classifier(clf, tmp, {!r})"
                case.refuses(call.format(name), valid=call.format(arch))


def test_save_classifier_refuses_a_wrong_number_of_labels() -> None:
    """`save_classifier` refuses a wrong number of labels."""
    with Case(heads) as case:
        start(case)
        for labels in ("a", "ab", "abcd"):
            case.refuses(f"heads.save_classifier(clf, tmp, 'bert', labels={list(labels)})")


def test_save_classifier_refuses_unmerged_adapters() -> None:
    """`save_classifier` refuses unmerged adapters, and takes merged ones."""
    for arch, suffix in [("bert", "q_proj"), ("gpt", "out_proj"), ("electra", "classifier")]:
        with Case(heads) as case:
            start(case, arch)
            case.run(f"heads.inject_lora(clf, lambda name, module: name.endswith({suffix!r}), 2, 4)")
            case.refuses(f"heads.save_classifier(clf, tmp, {arch!r})")
            case.run("widen(clf).requires_grad_(False)")
            case.refuses(f"heads.save_classifier(clf, tmp, {arch!r})")
            case.run("heads.merge_lora(clf)", f"heads.save_classifier(clf, tmp, {arch!r})")
            check_weights(case, "heads.load_classifier(tmp)[0].state_dict()", "clf.state_dict()")


@for_all(
    st.tuples(st.sampled_from(ARCHS), st.sampled_from(POOLS), st.integers(2, 5), seeds()),
    *((arch, how, 2 + k % 2, 0) for k, (arch, how) in enumerate(product(ARCHS, POOLS))),
    share=0.1,
)
def test_load_classifier_gives_the_same_logits(model: tuple[str, str, int, int]) -> None:
    """A float32 model gives the same logits as before it was saved."""
    arch, how, n_classes, _ = model
    with Case(heads, ids=TOKENS.ids, mask=TOKENS.mask) as case:
        start(case, *model)
        case.run("before, _ = clf.eval()(ids, None, mask)", f"heads.save_classifier(clf, tmp, {arch!r})")
        case.run("loaded, _ = heads.load_classifier(tmp)")
        case.agree("loaded(ids, None, mask)[0]", "before", through_layers(torch.float32))
        case.equal("loaded.pool, loaded.n_classes, loaded.d_model", (how, n_classes, 8))
        check_weights(case, "loaded.state_dict()", "clf.state_dict()")


def test_load_classifier_builds_the_backbone_in_eval_mode_without_dropout() -> None:
    """Builds `GPT` for "gpt", else `BertEncoder`; in eval mode, with dropout 0 in head and backbone."""
    for arch in ARCHS:
        with Case(heads, ids=TOKENS.ids) as case:
            start(case, arch)
            case.run(f"heads.save_classifier(clf, tmp, {arch!r})", "loaded, _ = heads.load_classifier(tmp)")
            kind = "GPT" if arch == "gpt" else "BertEncoder"
            case.holds("isinstance(loaded, heads.SequenceClassifier)", "a SequenceClassifier")
            case.holds(f"isinstance(loaded.backbone, heads.{kind})", f"a {kind} backbone")
            case.equal("[name for name, module in loaded.named_modules() if module.training]", [])
            case.equal("loaded.dropout.p", 0.0)
            case.agree("loaded.train()(ids)[0]", "loaded.eval()(ids)[0]", through_layers(torch.float32))


def test_load_classifier_returns_the_config_as_stored() -> None:
    """The config is returned as stored."""
    for arch in ARCHS:
        with Case(heads) as case:
            start(case, arch)
            case.run(f"heads.save_classifier(clf, tmp, {arch!r})", f"stored = {STORED}")
            stored = case.value("stored")
            case.run("_, config = heads.load_classifier(tmp)")
            case.equal("config", stored)
            case.equal(STORED, stored)
            case.run("stored['note'] = 'added later'", REWRITE)
            if case.accepts("_, config = heads.load_classifier(tmp)"):
                case.equal("config", stored)


def test_load_classifier_refuses_another_kind_of_head() -> None:
    """Refuses a `config.json` whose head is not of kind "sequence"."""
    with Case(heads) as case:
        start(case)
        case.run("heads.save_classifier(clf, tmp, 'bert')", f"stored = {STORED}")
        case.run("heads.save_classifier(clf, tmp / 'valid', 'bert')")
        for kind in ("token", "reward", "", "Sequence", "sequence-pair", None):
            case.run(f"stored['tl_head']['kind'] = {kind!r}", REWRITE)
            case.refuses("heads.load_classifier(tmp)", valid="heads.load_classifier(tmp / 'valid')")
