"""Get a loaded model and its tokenizer from whatever the user named or handed over."""

from pathlib import Path
from typing import Any

from headcheck.auditing import scope
from headcheck.auditing.checkpoints import from_recipe, load_stored
from headcheck.auditing.findings import Recipe
from headcheck.auditing.options import Options
from headcheck.auditing.portable import loading
from headcheck.auditing.signatures import takes_rewards
from headcheck.auditing.subject import Loaded, Origin
from headcheck.auditing.targets import Target
from headcheck.auditing.tokenizing import load_tokenizer, own_tokenizer
from headcheck.support.errors import UsageError
from headcheck.support.hub import Place


def _file(target: Target, made: loading.Made, options: Options) -> Loaded:
    """The model of `file.py:name`, with the tokenizer and the pairwise loss that its file defines."""
    arguments = {"path": target.path, "source": target.source, "name": target.attribute}
    recipe = Recipe(loading.load_from_file, arguments | {"dtype": options.dtype, "device": options.device})
    loaded = from_recipe(
        target.name, recipe, Origin.FILE, lambda: loading.model_of(made, options.dtype, options.device)
    )
    beside = loaded.model.came_with()
    found = (beside.get(key) for key in ("tokenizer", "tok", "TOKENIZER"))
    loaded.tokenizer = next(
        (t for t in found if hasattr(t, "encode") and not isinstance(t, str | type)), None
    )
    losses = [
        key
        for key, value in beside.items()
        if "loss" in key.lower() and key != target.attribute and callable(value) and takes_rewards(value)
    ]
    if len(losses) == 1 and not isinstance(beside[losses[0]], type):
        recipe = Recipe(loading.load_from_file, recipe.arguments | {"name": losses[0]})
        name = f"{target.name.rpartition(':')[0]}:{losses[0]}"
        loaded.loss = Loaded(
            loading.model_and_tokenizer(beside[losses[0]])[0], name, recipe=recipe, origin=Origin.BESIDE
        )
    return loaded


def _in_memory(target: Target) -> Loaded:
    try:
        model, tokenizer = loading.model_and_tokenizer(target.value)
    except TypeError:
        expected = "a module, a function, a hub name or a path"
        raise UsageError(f"the model must be {expected}, not {target.value!r:.80}") from None
    return Loaded(model, str(getattr(model, "name_or_path", None) or target.name), tokenizer)


def load(target: Target, tokenizer: Any, options: Options, classes: int | None = None) -> Loaded:
    """Load the target. `classes` is how many the data has, for a head that a checkpoint lacks."""
    if isinstance(tokenizer, str | Path):
        tokenizer = load_tokenizer(Place(str(tokenizer)), options)
    if isinstance(target.value, str | Path) and (target.factory or not target.path):
        loaded = load_stored(str(target.value), options, tokenizer, classes)
    elif options.revision or options.subfolder:
        raise UsageError(f"{target.name}: --revision and --subfolder are for a hub name or a folder")
    else:
        scope.refuse_object(target.name, target.value)
        loaded = _file(target, target.made, options) if target.path and target.made else _in_memory(target)
        if not options.pooling:
            scope.refuse_object(target.name, loaded.model)
    if any(p.is_meta for p in loaded.model.parameters()):
        raise UsageError(f"{loaded.name}: some weights are on the meta device: load the whole model first")
    if tokenizer is not None:
        loaded.tokenizer = tokenizer
    elif loaded.tokenizer is None and not options.pooling and loaded.origin is not Origin.ADAPTER:
        loaded.tokenizer = own_tokenizer(loaded.model, options)
    return loaded
