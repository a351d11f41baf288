"""Load from a folder or the hub: a checkpoint, an adapter, a sentence model, a classifier or a tokenizer."""

import enum
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from headcheck.auditing.check import LoadCall
from headcheck.auditing.options import AuditOptions
from headcheck.auditing.standalone.calling import is_a
from headcheck.auditing.standalone.loading import (
    adapter_weights,
    load_adapter,
    load_directory,
    load_pickled,
    load_sentence_model,
    load_transformer,
)
from headcheck.auditing.subjects.refusals import onnx_refusal, refuse_config
from headcheck.support.errors import UsageError, one_line
from headcheck.support.extras import need
from headcheck.support.files import read_text
from headcheck.support.hub import HUB_NAME, NoSuchModel, Place, no_progress_bars

ASK_TO_TRUST = "Read that code, and pass --trust-remote-code to run it"
MAX_BYTES = 256 * 2**20
_FILES = (
    *("tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model"),
)
_SEQUENCE, _TOKEN = "AutoModelForSequenceClassification", "AutoModelForTokenClassification"
_SPANS = "AutoModelForQuestionAnswering"
_BY_KIND = {
    "token-classifier": _TOKEN,
    "embedding": "AutoModel",
    "question-answering": _SPANS,
    "causal-lm": "AutoModelForCausalLM",
    "masked-lm": "AutoModelForMaskedLM",
    "seq2seq-lm": "AutoModelForSeq2SeqLM",
}
# By the name of a stored class, or of a PEFT task.
_HEADS = {
    "TokenClassification|TOKEN_CLS": _TOKEN,
    "QuestionAnswering|QUESTION_ANS": _SPANS,
    "SequenceClassification|SEQ_CLS": _SEQUENCE,
    "FEATURE_EXTRACTION": "AutoModel",
}
_LANGUAGE_HEADS = {
    "CausalLM|LMHeadModel|CAUSAL_LM": _BY_KIND["causal-lm"],
    "MaskedLM": _BY_KIND["masked-lm"],
    "ConditionalGeneration|SEQ_2_SEQ_LM": _BY_KIND["seq2seq-lm"],
}
_ONNX_FILES = ("model.onnx", "onnx/model.onnx")


class Origin(enum.Enum):
    """Where a model came from."""

    MEMORY = "handed over by the caller"
    CHECKPOINT = "a folder or a hub repository"
    ADAPTER = "a PEFT adapter on its base"
    DIRECTORY = "a classifier directory"
    FILE = "file.py:name"
    BESIDE = "a loss that stands in the model's file"


@dataclass
class Loaded:
    """A model and where it came from."""

    model: Any
    name: str
    tokenizer: Any = None
    recipe: LoadCall = field(default_factory=lambda: LoadCall(load_pickled, {}))
    load: Callable[[int], Any] | None = None  # gives it again, under a seed
    build: Callable[[int], Any] | None = None  # likewise, for one in memory that a function returned
    origin: Origin = Origin.MEMORY
    headless: bool = False  # the checkpoint never claimed to have a head
    loss: "Loaded | None" = None  # a pairwise loss that goes with it
    labels: list[str] = field(default_factory=list)  # its classes' names, where the model does not hold them
    notes: list[str] = field(default_factory=list)


def load_tokenizer(place: Place, options: AuditOptions) -> Any:
    """Load the tokenizer of a folder, a hub repository or a tokenizer.json."""
    is_file = Path(place.name).is_file()
    need("audit", "tokenizers" if is_file else "transformers")
    try:
        if is_file:
            from tokenizers import Tokenizer

            return Tokenizer.from_str(read_text(Path(place.name), MAX_BYTES))
        from transformers import AutoTokenizer

        keywords = place.keywords() | {"trust_remote_code": options.trust_remote_code}
        tokenizer: Any = AutoTokenizer.from_pretrained(place.name, **keywords)
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # it makes up an empty one from the config
            raise FileNotFoundError("its vocabulary is missing")
        return tokenizer
    except UsageError:
        raise
    except Exception as error:
        # Reading its settings also tells a hub that is out of reach from a tokenizer that is not there.
        own_code = not is_file and "auto_map" in (place.json("tokenizer_config.json") or {})
        advice = ASK_TO_TRUST if own_code and not options.trust_remote_code else "Name another by --tokenizer"
        raise UsageError(f"{place}: the tokenizer cannot be loaded ({one_line(error)}). {advice}") from None


def stored_tokenizer(place: Place, options: AuditOptions) -> Any:
    """The tokenizer beside a model, or above it if that is in a subfolder. None only if there is none."""
    if not Path(place.name).is_dir() and not HUB_NAME.fullmatch(place.name):
        return None
    for where in dict.fromkeys([place, Place(place.name, place.revision)]):
        try:
            if where.has_any(_FILES):
                return load_tokenizer(where, options)
        except NoSuchModel:
            return None
    return None


def own_tokenizer(model: nn.Module, options: AuditOptions) -> Any:
    """The tokenizer that a part of the model carries, or the one stored with its backbone."""
    for module in model.modules():
        if hasattr(found := getattr(module, "tokenizer", None), "encode") and not isinstance(found, str):
            return found
    stock = [module for module in model.modules() if is_a(module, "transformers")]
    name = next((module.name_or_path for module in stock if getattr(module, "name_or_path", "")), None)
    return name and stored_tokenizer(Place(str(name)), options)


def from_recipe(
    name: str, recipe: LoadCall, origin: Origin, first: Callable[[], Any] | None = None
) -> Loaded:
    """Load a model as its scripts will. `first` gives it, if that work is already done."""

    def load(seed: int) -> Any:
        torch.manual_seed(seed)
        with no_progress_bars():
            return recipe.loader(**recipe.arguments)

    try:
        return Loaded(first() if first else load(0), name, recipe=recipe, load=load, origin=origin)
    except (Exception, SystemExit) as error:
        raise UsageError(f"{name}: cannot be loaded ({one_line(error)})") from None


def _absolute(name: str) -> str:
    """The name by which a script finds a folder from anywhere."""
    return str(Path(name).resolve()) if Path(name).exists() else name


def _architecture(config: dict[str, Any]) -> str:
    return str(next(iter(config.get("architectures") or []), ""))


def _stock_class(name: str) -> type | None:
    import transformers

    found = getattr(transformers, name, None) if name.isidentifier() else None
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None


def _loading_class(config: dict[str, Any], options: AuditOptions, task: str = "") -> tuple[str, bool]:
    """The class to load a checkpoint with, and whether that puts a head on a checkpoint that claims none."""
    stored, classifies = _architecture(config), bool(options.data or options.fresh)
    named, own_code = task or stored, config.get("auto_map", {})
    heads = _HEADS | ({} if classifies else _LANGUAGE_HEADS)
    auto = next((auto for pattern, auto in heads.items() if re.search(pattern, named)), None)
    bare = re.fullmatch(r"(?!.*(For|Head|MTModel))\w+Model", named)
    labelled = config.get("id2label") and not config.get("is_encoder_decoder")  # BART always has some
    if options.kind:
        auto = _BY_KIND.get(options.kind, _SEQUENCE)
    elif "Reward" in named and "AutoModel" in own_code:
        auto = "AutoModel"
    elif bare and not task and (labelled or classifies) and "EncoderModel" not in named:
        auto = _SEQUENCE
    elif auto not in _HEADS.values() and (bare or not classifies) and not own_code and _stock_class(named):
        auto = named
    auto = auto or ("AutoModel" if bare else _SEQUENCE)
    return auto, auto in (_SEQUENCE, _TOKEN, _SPANS) and auto.removeprefix("AutoModel") not in stored


def _transformer(place: Place, config: dict[str, Any], options: AuditOptions) -> dict[str, Any]:
    """The arguments of `load_transformer`, but for the class. Refuses what should not be loaded."""
    from transformers import CONFIG_MAPPING

    own_code = "auto_map" in config and config.get("model_type") not in CONFIG_MAPPING
    if own_code and not options.trust_remote_code:
        raise UsageError(f"{place}: this model brings code of its own. {ASK_TO_TRUST}")
    refuse_config(str(place), config, _stock_class(_architecture(config)))
    arguments = {"name": _absolute(place.name), "dtype": options.dtype, "device": options.device or "cpu"}
    return arguments | place.keywords() | {"trust_remote_code": options.trust_remote_code}


def _checkpoint(place: Place, config: dict[str, Any], options: AuditOptions, classes: int | None) -> Loaded:
    need("audit", "transformers")
    auto, headless = _loading_class(config, options)
    arguments = _transformer(place, config, options) | {"auto": auto}
    if headless and (classes := 1 if options.kind in ("reward", "cross-encoder", "regression") else classes):
        arguments["num_labels"] = classes
    loaded = from_recipe(str(place), LoadCall(load_transformer, arguments), Origin.CHECKPOINT)
    loaded.headless = headless
    if headless:
        loaded.notes.append(f"The checkpoint names no such head, and was loaded with {auto}; --kind chooses.")
    return loaded


def _adapter(place: Place, config: dict[str, Any], options: AuditOptions, tokenizer: Any) -> Loaded:
    need("audit", "transformers", "peft")
    name = str(config.get("base_model_name_or_path") or "")
    if name and not Path(name).exists() and Path(place.name, name).exists():
        name = str(Path(place.name, name))
    if not name or not (Path(name).is_dir() or HUB_NAME.fullmatch(name)):
        advice = "set base_model_name_or_path in adapter_config.json"
        raise UsageError(f"{place}: the base model {name!r} is not there: {advice}")
    base = Place(name, None if Path(name).is_dir() else config.get("revision"))
    base_config = base.json("config.json") or {}
    task = config.get("task_type") or (config.get("auto_mapping") or {}).get("base_model_class") or ""
    auto, headless = _loading_class(base_config, options, task)
    arguments = _transformer(base, base_config, options) | {"auto": auto}
    given: dict[str, Any] = {"name": _absolute(place.name), "where": place.keywords()}
    try:
        rows = {key: len(weight) for key, weight in adapter_weights(**given).items() if weight.ndim}
    except Exception as error:
        raise UsageError(f"{place}: the adapter's weights cannot be read ({one_line(error)})") from None
    for key, count in rows.items():
        if re.search(r"\.(classifier|score|(classifier|classification_head)\.out_proj)\.weight$", key):
            arguments |= {"num_labels": count, "ignore_mismatched_sizes": True}
    table = r"(word_embeddings|embed_tokens|wte)\.(base_layer\.)?weight$"
    size = next((count for key, count in rows.items() if re.search(table, key)), None)
    tokenizer = tokenizer or stored_tokenizer(place, options) or stored_tokenizer(base, options)
    given.update(base=arguments, pad_id=getattr(tokenizer, "pad_token_id", None), vocabulary=size)
    loaded = from_recipe(str(place), LoadCall(load_adapter, given), Origin.ADAPTER)
    loaded.tokenizer, loaded.headless = tokenizer, headless
    return loaded


def _sentence_model(place: Place, modules: list[Any], options: AuditOptions) -> Loaded:
    for module in modules:
        kind = str(module.get("type") if isinstance(module, dict) else module)
        if not kind.startswith("sentence_transformers.") and not options.trust_remote_code:
            raise UsageError(f"{place}: modules.json names code of its own, {kind}. {ASK_TO_TRUST}")
        if kind.endswith("CLIPModel"):
            refuse_config(str(place), {"vision_config": True}, None)
    need("audit", "transformers", "sentence_transformers")
    kind = (place.json("config_sentence_transformers.json") or {}).get("model_type", "SentenceTransformer")
    if kind not in ("SentenceTransformer", "CrossEncoder", "SparseEncoder"):
        raise UsageError(f"{place}: a {kind} is not a kind of model that can be audited")
    arguments = _transformer(place, place.json("config.json") or {}, options) | {"kind": kind}
    return from_recipe(str(place), LoadCall(load_sentence_model, arguments), Origin.CHECKPOINT)


def _directory(place: Place, config: dict[str, Any], options: AuditOptions, tokenizer: Any) -> Loaded:
    from headcheck.impl.heads import load_classifier

    folder, device = str(Path(place.name, place.subfolder or "")), options.device or "cpu"

    def load(seed: int) -> Any:
        torch.manual_seed(seed)
        return load_classifier(folder)[0].to(device, getattr(torch, options.dtype or "float32"))

    recipe = LoadCall(load_directory, {"folder": _absolute(folder), "dtype": options.dtype, "device": device})
    try:
        loaded = Loaded(load(0), str(place), recipe=recipe, load=load, origin=Origin.DIRECTORY)
    except ValueError as error:
        raise UsageError(str(error)) from None
    loaded.labels = config["tl_head"]["labels"]
    if tokenizer is None and (file := Path(folder, "tokenizer.json")).is_file():
        loaded.tokenizer = load_tokenizer(Place(str(file)), options)
    return loaded


def _by_its_files(place: Place, options: AuditOptions, tokenizer: Any, classes: int | None) -> Loaded:
    if (modules := place.json("modules.json")) and options.kind in (None, "embedding", "cross-encoder"):
        return _sentence_model(place, modules, options)
    if config := place.json("adapter_config.json"):
        return _adapter(place, config, options, tokenizer)
    if (config := place.json("config.json")) is None:
        reach = "" if Path(place.name).is_dir() else "no such folder, and the hub gives "
        raise UsageError(f"{place}: {reach}no config.json, adapter_config.json or modules.json")
    if "tl_arch" in config or "tl_format" in config:
        return _directory(place, config, options, tokenizer)
    loaded = _checkpoint(place, config, options, classes)
    loaded.tokenizer = tokenizer or stored_tokenizer(place, options)
    return loaded


def load_stored(name: str, options: AuditOptions, tokenizer: Any, classes: int | None) -> Loaded:
    """Load a folder or a hub repository. `classes` is how many the data has, for a head that it lacks."""
    if name.lower().endswith((".onnx", ".ort")):
        raise onnx_refusal(name)
    if Path(name).is_file():
        raise UsageError(f"{name}: name the model's folder, not a file in it")
    if not Path(name).is_dir() and not HUB_NAME.fullmatch(name):
        raise UsageError(f"{name}: no such folder, and not a hub name or a file.py:name")
    if Path(name).is_dir() and options.revision:
        raise UsageError(f"{name}: --revision is for a hub name, and this is a folder")
    if Path(name).is_dir() and not Path(name, options.subfolder or "").is_dir():
        raise UsageError(f"{name}: there is no subfolder {options.subfolder!r}")
    place = Place(name, options.revision, options.subfolder)
    weights = ("model.safetensors", "pytorch_model.bin", "model.safetensors.index.json")
    try:
        return _by_its_files(place, options, tokenizer, classes)
    except UsageError as error:
        try:
            only_onnx = place.has_any(_ONNX_FILES) and not place.has_any(weights)
        except UsageError:
            only_onnx = False
        raise (onnx_refusal(str(place)) if only_onnx else error) from None
