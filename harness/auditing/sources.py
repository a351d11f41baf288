"""From what the user named, or handed over, to a loaded model and its tokenizer."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from headcheck.auditing.findings import ModelError, Recipe
from headcheck.auditing.guard import no_progress_bars
from headcheck.auditing.options import Options
from headcheck.auditing.portable import loading
from headcheck.auditing.portable.calling import Function
from headcheck.auditing.portable.directory import load_directory
from headcheck.auditing.signatures import is_a, takes_rewards
from headcheck.auditing.subject import Loaded
from headcheck.auditing.targets import Target
from headcheck.support.errors import UsageError
from headcheck.support.extras import need
from headcheck.support.files import read_text
from headcheck.support.hub import HUB_NAME, model_json

_SEQUENCE, _TOKEN = "AutoModelForSequenceClassification", "AutoModelForTokenClassification"
_ASK = "Read that code, and pass --trust-remote-code to run it"


def load_tokenizer(name: str, options: Options, quietly: bool = False) -> Any:
    """The tokenizer of a folder, a hub name or a tokenizer.json. `quietly` gives None if there is none."""
    try:
        if Path(name).is_file():
            need("audit", "tokenizers")
            from tokenizers import Tokenizer

            return Tokenizer.from_str(read_text(Path(name), 256 * 2**20))
        need("audit", "transformers")
        from transformers import AutoTokenizer

        tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=options.trust_remote_code)
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # it makes up an empty one from the config
            raise FileNotFoundError("there are no tokenizer files")
        return tokenizer
    except Exception as error:
        folder = Path(name)
        stored = folder.is_dir() and any(any(folder.glob(files)) for files in ("tokenizer*", "vocab*"))
        if quietly and not stored:
            return None
        if isinstance(error, UsageError):
            raise
        advice = _ASK if "trust_remote_code" in str(error) else "Name another with --tokenizer"
        raise UsageError(f"{name}: the tokenizer cannot be loaded ({ModelError(error)}). {advice}") from None


def _from_recipe(name: str, recipe: Recipe, origin: str, first: Callable[[], Any] | None = None) -> Loaded:
    def load(seed: int) -> Any:
        torch.manual_seed(seed)
        with no_progress_bars():
            return recipe.loader(**recipe.arguments)

    try:
        return Loaded(first() if first else load(0), name, recipe=recipe, load=load, origin=origin)
    except (Exception, SystemExit) as error:
        if "trust_remote_code" in str(error):
            raise UsageError(f"{name}: this model brings code of its own. {_ASK}") from None
        raise UsageError(f"{name}: cannot be loaded ({ModelError(error)})") from None


def _place(name: str) -> str:
    """So that a script finds a folder from anywhere."""
    return str(Path(name).resolve()) if Path(name).exists() else name


def _auto_class(config: dict[str, Any], options: Options, hint: str = "") -> tuple[str, bool]:
    """The class to load a checkpoint with, and whether that puts a head on a checkpoint that claims none."""
    stored = " ".join(config.get("architectures") or [])
    named = hint or stored
    if options.kind:
        auto = {"token-classifier": _TOKEN, "embedding": "AutoModel"}.get(options.kind, _SEQUENCE)
    elif re.search("TokenClassification|TOKEN_CLS", named):
        auto = _TOKEN
    elif re.search("QuestionAnswering|QUESTION_ANS", named):
        auto = "AutoModelForQuestionAnswering"
    elif re.search("Reward", named) and "AutoModel" in config.get("auto_map", {}):
        auto = "AutoModel"
    elif named == "FEATURE_EXTRACTION" or re.fullmatch(r"(?!.*(For|LMHead))\w+Model", named):
        labelled = not hint and (config.get("id2label") or options.data or options.fresh)
        auto = _SEQUENCE if labelled and "EncoderModel" not in named else "AutoModel"
    else:
        auto = _SEQUENCE
    return auto, auto != "AutoModel" and auto.removeprefix("AutoModel") not in stored


def _transformer(name: str, auto: str, options: Options) -> dict[str, Any]:
    arguments = {
        "name": _place(name),
        "auto": auto,
        "dtype": options.dtype,
        "device": options.device or "cpu",
    }
    return arguments | {"trust_remote_code": options.trust_remote_code}


def _checkpoint(name: str, config: dict[str, Any], options: Options, classes: int | None) -> Loaded:
    need("audit", "transformers")
    auto, headless = _auto_class(config, options)
    arguments = _transformer(name, auto, options)
    if headless and (classes := 1 if options.kind in ("reward", "cross-encoder") else classes):
        arguments["num_labels"] = classes
    loaded = _from_recipe(name, Recipe(loading.load_transformer, arguments), "checkpoint")
    loaded.headless = headless
    if headless:
        loaded.notes.append(f"The checkpoint names no such head, and was loaded with {auto}; --kind chooses.")
    return loaded


def _adapter(name: str, config: dict[str, Any], options: Options, tokenizer: Any) -> Loaded:
    need("audit", "transformers", "peft")
    import peft

    base = str(config.get("base_model_name_or_path") or "")
    base = str(Path(name, base)) if base and not Path(base).exists() and Path(name, base).exists() else base
    if not base or not (Path(base).is_dir() or HUB_NAME.fullmatch(base)):
        raise UsageError(
            f"{name}: the base model {base!r} is not there: set base_model_name_or_path in "
            "adapter_config.json"
        )
    base_config = model_json(base, "config.json") or {}
    task = config.get("task_type") or (config.get("auto_mapping") or {}).get("base_model_class") or ""
    auto, headless = _auto_class(base_config, options, "" if task in ("CAUSAL_LM", "SEQ_2_SEQ_LM") else task)
    arguments = _transformer(base, auto, options) | (
        {"revision": config["revision"]} if config.get("revision") else {}
    )
    try:
        shapes = {key: w.shape for key, w in peft.load_peft_weights(name, device="cpu").items()}
    except Exception as error:
        raise UsageError(f"{name}: the adapter's weights cannot be read ({ModelError(error)})") from None
    for key, shape in shapes.items():
        if re.search(
            r"\.(classifier|score|classifier\.out_proj|classification_head\.out_proj)\.weight$", key
        ):
            arguments |= {"num_labels": shape[0], "ignore_mismatched_sizes": True}
    tables = (
        shape[0]
        for key, shape in shapes.items()
        if re.search(r"(word_embeddings|embed_tokens|wte)\.(base_layer\.)?weight$", key)
    )
    tokenizer = tokenizer or load_tokenizer(name, options, True) or load_tokenizer(base, options, True)
    given = {"name": _place(name), "base": arguments, "pad_id": getattr(tokenizer, "pad_token_id", None)}
    loaded = _from_recipe(
        name, Recipe(loading.load_adapter, given | {"vocabulary": next(tables, None)}), "adapter"
    )
    loaded.tokenizer, loaded.headless = tokenizer, headless
    return loaded


def _sentence_model(name: str, modules: list[Any], options: Options) -> Loaded:
    for module in modules:
        kind = str(module.get("type") if isinstance(module, dict) else module)
        if not kind.startswith("sentence_transformers.") and not options.trust_remote_code:
            raise UsageError(f"{name}: modules.json names code of its own, {kind}. {_ASK}")
    need("audit", "transformers", "sentence_transformers")
    kind = (model_json(name, "config_sentence_transformers.json") or {}).get(
        "model_type", "SentenceTransformer"
    )
    if kind not in ("SentenceTransformer", "CrossEncoder", "SparseEncoder"):
        raise UsageError(f"{name}: a {kind} is not a kind of model that can be audited")
    arguments = _transformer(name, "", options) | {"kind": kind}
    del arguments["auto"]
    return _from_recipe(name, Recipe(loading.load_sentence_model, arguments), "checkpoint")


def _directory(name: str, options: Options) -> Loaded:
    from headcheck.impl.heads import load_classifier

    def load(seed: int) -> Any:
        torch.manual_seed(seed)
        return load_classifier(name)[0].to(
            options.device or "cpu", getattr(torch, options.dtype or "float32")
        )

    recipe = Recipe(
        load_directory, {"folder": _place(name), "dtype": options.dtype, "device": options.device or "cpu"}
    )
    try:
        return Loaded(load(0), name, recipe=recipe, load=load, origin="directory")
    except ValueError as error:
        raise UsageError(str(error)) from None


def _file(target: Target, made: loading.Made, options: Options) -> Loaded:
    path, _, attribute = target.name.rpartition(":")
    arguments = {"path": target.path, "source": target.source, "name": attribute}
    recipe = Recipe(loading.load_from_file, arguments | {"dtype": options.dtype, "device": options.device})
    loaded = _from_recipe(
        target.name, recipe, "file", lambda: loading.model_of(made, options.dtype, options.device)
    )
    beside = loaded.model.came_with()
    found = (beside.get(key) for key in ("tokenizer", "tok", "TOKENIZER"))
    loaded.tokenizer = next(
        (t for t in found if hasattr(t, "encode") and not isinstance(t, str | type)), None
    )
    losses = [
        key
        for key, value in beside.items()
        if "loss" in key.lower() and key != attribute and callable(value) and takes_rewards(value)
    ]
    if len(losses) == 1 and not isinstance(beside[losses[0]], type):
        recipe = Recipe(loading.load_from_file, recipe.arguments | {"name": losses[0]})
        loaded.loss = Loaded(
            _as_module(beside[losses[0]]), f"{path}:{losses[0]}", recipe=recipe, origin="beside"
        )
    return loaded


def _named(name: str, options: Options, tokenizer: Any, classes: int | None) -> Loaded:
    if Path(name).is_file():
        raise UsageError(f"{name}: name the model's folder, not a file in it")
    if not Path(name).is_dir() and not HUB_NAME.fullmatch(name):
        raise UsageError(f"{name}: no such folder, and not a hub name or a file.py:name")
    if (modules := model_json(name, "modules.json")) and options.kind in (None, "embedding", "cross-encoder"):
        return _sentence_model(name, modules, options)
    if config := model_json(name, "adapter_config.json"):
        return _adapter(name, config, options, tokenizer)
    if (config := model_json(name, "config.json")) is None:
        reach = "" if Path(name).is_dir() else "no such folder, and the hub gives "
        raise UsageError(f"{name}: {reach}no config.json, adapter_config.json or modules.json")
    if "tl_arch" in config or "tl_format" in config:
        loaded = _directory(name, options)
        loaded.labels = config["tl_head"]["labels"]
        if tokenizer is None and (file := Path(name, "tokenizer.json")).is_file():
            loaded.tokenizer = load_tokenizer(str(file), options)
        return loaded
    loaded = _checkpoint(name, config, options, classes)
    loaded.tokenizer = tokenizer or load_tokenizer(name, options, quietly=True)
    return loaded


def _as_module(model: Any) -> Any:
    return model if isinstance(model, nn.Module) else Function(model)


def _own_tokenizer(model: nn.Module, options: Options) -> Any:
    """One that a part of the model carries, or the one stored with its backbone."""
    for module in model.modules():
        if hasattr(found := getattr(module, "tokenizer", None), "encode") and not isinstance(found, str):
            return found
    stored = (
        getattr(module, "name_or_path", "") for module in model.modules() if is_a(module, "transformers")
    )
    name = next(filter(None, stored), None)
    return name and load_tokenizer(name, options, quietly=True)


def load(target: Target, tokenizer: Any, options: Options, classes: int | None = None) -> Loaded:
    """`classes` is how many the data has, for a head that the checkpoint lacks."""
    if isinstance(tokenizer, str | Path):
        tokenizer = load_tokenizer(str(tokenizer), options)
    if isinstance(target.value, str | Path) and (target.factory or not target.path):
        loaded = _named(str(target.value), options, tokenizer, classes)
    elif target.path and target.made:
        loaded = _file(target, target.made, options)
    else:
        try:
            model, own = loading.model_and_tokenizer(target.value)
        except TypeError:
            expected = "a module, a function, a hub name or a path"
            raise UsageError(f"the model must be {expected}, not {target.value!r:.80}") from None
        loaded = Loaded(model, getattr(model, "name_or_path", None) or target.name, own)
    if any(p.is_meta for p in loaded.model.parameters()):
        raise UsageError(f"{loaded.name}: some weights are on the meta device: load the whole model first")
    if tokenizer is not None:
        loaded.tokenizer = tokenizer
    elif loaded.tokenizer is None and not options.pooling:
        loaded.tokenizer = _own_tokenizer(loaded.model, options)
    return loaded
