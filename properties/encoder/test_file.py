"""`save_mlm` and `load_mlm`."""

import os

import pytest

import encoder
from headcheck.properties.case import Case, for_all
from headcheck.properties.encoder.inputs import (
    CLOSE,
    CORNERS,
    TINY,
    Settings,
    Trial,
    build,
    config,
    mlm_logits,
    refuses_naming,
    trials,
    values,
)

READ = """with safetensors.safe_open(path, 'pt') as file:
    metadata, tensors = file.metadata(), {key: file.get_tensor(key).clone() for key in file.keys()}
stored = json.loads(metadata['config'])"""
REWRITE = "path.write_bytes(safetensors.torch.save(tensors, metadata))"
BROKEN_FILES = [
    "path.unlink()",
    "path.write_bytes(b'')",
    "path.write_bytes(path.read_bytes()[:100])",
    "path.write_bytes(path.read_bytes()[:-1])",
    "path.write_text('not a model, only some text')",
    "torch.save(model.state_dict(), path)",
]
BROKEN_CONTENTS = [
    "metadata = None",
    "metadata['format'] = 'pt'",
    "metadata['format'] = 'masked-lm/2'",
    "del metadata['config']",
    "metadata['config'] = metadata['config'][:20]",
    "metadata['config'] = '[]'",
    "del stored['eps']\nmetadata['config'] = json.dumps(stored)",
    "metadata['config'] = json.dumps(stored | {'n_heads': 3})",
    "metadata['config'] = json.dumps(stored | {'tied': False})",
    "metadata['config'] = json.dumps(stored | {'vocab': 12})",
    "del tensors['vocab_bias']",
    "del tensors['encoder.tok_emb.weight']",
    "tensors['decoder.bias'] = torch.zeros(11)",
    "tensors['vocab_bias'] = torch.zeros(1)",
]


def save(case: Case, settings: Settings = TINY, dtype: str = "float") -> None:
    case.make_folder()
    build(case, "MaskedLM", settings, dtype=dtype)
    case.run("import safetensors.torch", "path = tmp / 'saved.safetensors'", "encoder.save_mlm(model, path)")


def test_save_mlm_writes_each_parameter_once() -> None:
    """The file has each parameter under its name and in its dtype, a tied table once, and the metadata."""
    for tied, dtype in [(True, "float"), (False, "double"), (True, "bfloat16")]:
        settings = {**TINY, "tied": tied, "checkpointing": not tied}
        with Case(encoder) as case:
            save(case, settings, dtype)
            case.run(READ, f"expected = {values('model')}")
            if tied:
                case.run("expected.pop('decoder.weight', None)")
            case.holds(
                "{key: (w.dtype, w.tolist()) for key, w in tensors.items()} == expected",
                "the file holds the model's parameters, each of them once",
            )
            case.equal("metadata['format'], stored", ("masked-lm/1", settings))


@for_all(trials(), *CORNERS[1:], share=0.12)
def test_load_mlm_gives_the_saved_model(trial: Trial) -> None:
    """The loaded model has the same config, values and logits, in eval mode, with every part trainable."""
    settings, ids, _ = trial
    with Case(encoder, ids=ids) as case:
        save(case, settings, "double")
        case.run("loaded = encoder.load_mlm(path)")
        case.holds("isinstance(loaded, encoder.MaskedLM)", "the result is a MaskedLM")
        case.holds("loaded.config == model.config", "the config is the same")
        case.holds(f"{values('loaded')} == {values('model')}", "dtypes and values are the same")
        case.holds("not any(part.training for part in loaded.modules())", "it is in eval mode")
        case.holds("all(p.requires_grad for p in loaded.parameters())", "every parameter is trainable")
        case.agree("len(list(loaded.parameters()))", "len(list(model.parameters()))")
        case.close("loaded(ids)", mlm_logits(case, settings, ids, None), CLOSE)


def test_load_mlm_keeps_the_dtype_and_lets_go_of_the_file() -> None:
    """The loaded model has the saved dtypes, and later changes to the file do not reach it."""
    for dtype in ("float", "half", "bfloat16"):
        with Case(encoder) as case:
            save(case, dtype=dtype)
            case.run(
                "loaded = encoder.load_mlm(path=str(path))",
                "with path.open('r+b') as file:\n    file.write(bytes(path.stat().st_size))",
            )
            case.holds(f"{values('loaded')} == {values('model')}", "dtypes and values are the same")


def test_save_mlm_makes_folders_and_leaves_the_model_alone() -> None:
    """`save_mlm` makes missing folders, leaves no other file, and leaves the model as it was."""
    with Case(encoder) as case:
        case.make_folder()
        build(case, "MaskedLM", TINY)
        case.run(
            "model.train().transform.requires_grad_(False)",
            "model.transform.weight.data = model.transform.weight.data.T  # not contiguous",
            f"state = lambda: ({values('model')}, [p.requires_grad for p in model.parameters()])",
            "before = state()",
            "encoder.save_mlm(model=model, path=str(tmp / 'a' / 'b' / 'model'))",
        )
        case.holds("state() == before and model.training", "the model is as it was")
        case.equal("sorted(path.name for path in tmp.rglob('*'))", ["a", "b", "model"])
        case.run("loaded = encoder.load_mlm(tmp / 'a' / 'b' / 'model')")
        case.holds(f"{values('loaded')} == before[0]", "the file holds the model")
        case.holds("all(p.requires_grad for p in loaded.parameters())", "every parameter is trainable")


def test_save_mlm_replaces_a_file_in_one_step() -> None:
    """An existing file is replaced in one step: whoever has it open still reads the old one."""
    with Case(encoder) as case:
        save(case)
        if os.name == "nt":
            pytest.skip("Windows cannot replace a file that is open")
        case.run(
            "old = path.read_bytes()",
            "model.vocab_bias.data += 1",
            "with path.open('rb') as reader:\n    encoder.save_mlm(model, path)\n    read = reader.read()",
        )
        case.holds("read == old", "the old file is not written over")
        case.agree("encoder.load_mlm(path).vocab_bias", "model.vocab_bias")


def test_save_mlm_that_fails_leaves_the_old_file() -> None:
    """A save that fails leaves the old file whole; a model that is not a `MaskedLM` is refused."""
    with Case(encoder) as case:
        save(case)
        case.run("import contextlib", "old = path.read_bytes()")
        for kind in ("Encoder", "Classifier"):
            case.refuses(f"encoder.save_mlm(encoder.{kind}({config(TINY)}), path)")
        case.run(
            "model.to('meta')  # it has no values to save",
            "with contextlib.suppress(Exception):\n    encoder.save_mlm(model, path)",
        )
        case.holds("list(tmp.iterdir()) == [path] and path.read_bytes() == old", "only the old file is there")


def test_load_mlm_refuses_a_broken_or_foreign_file() -> None:
    """A file that is missing, cut short or foreign, or whose config and tensors do not fit, is refused."""
    for spoil in BROKEN_FILES + [f"{READ}\n{change}\n{REWRITE}" for change in BROKEN_CONTENTS]:
        with Case(encoder) as case:
            save(case)
            case.run(spoil)
            refuses_naming(case, "encoder.load_mlm(path)", "path.name")
