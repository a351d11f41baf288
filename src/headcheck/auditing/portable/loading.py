"""Load each kind of model as its users do. `absent_weights` lists what its checkpoint lacked."""

import inspect
import operator
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from headcheck.auditing.portable.calling import Function
from headcheck.auditing.portable.patches import watching_loads


def dtype_keyword() -> str:
    """The keyword by which the installed `from_pretrained` takes a dtype."""
    import transformers

    return "dtype" if tuple(map(int, transformers.__version__.split(".")[:2])) >= (4, 56) else "torch_dtype"


def load_transformer(name: str, auto: str, dtype: str | None, device: str, **options: Any) -> Any:
    """A checkpoint, as the class of transformers that `auto` names."""
    import transformers

    options[dtype_keyword()] = getattr(torch, dtype) if dtype else "auto"
    model, info = getattr(transformers, auto).from_pretrained(name, output_loading_info=True, **options)
    model.absent_weights = sorted(info["missing_keys"])
    return model.to(device)


def load_sentence_model(
    name: str, kind: str, dtype: str | None, device: str, subfolder: str = "", **options: Any
) -> Any:
    """A model of sentence-transformers, as the class that `kind` names."""
    import huggingface_hub
    import sentence_transformers

    if subfolder and not Path(name).is_dir():
        revision = options.pop("revision", None)
        name = str(
            huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=f"{subfolder}/*")
        )
    name = str(Path(name, subfolder)) if subfolder else name
    options["model_kwargs"] = {dtype_keyword(): getattr(torch, dtype) if dtype else "auto"}
    model = getattr(sentence_transformers, kind)(name, device=device, **options)
    return model.to(getattr(torch, dtype)) if dtype else model


def adapter_weights(name: str, where: dict[str, Any]) -> Any:
    """The tensors of a stored adapter. `where` may hold its revision and subfolder."""
    import peft

    return peft.load_peft_weights(name, device="cpu", **where)


def load_adapter(
    name: str, where: dict[str, Any], base: dict[str, Any], pad_id: int | None, vocabulary: int | None
) -> Any:
    """An adapter on its base, for inference."""
    import peft

    model = load_transformer(**base)
    if vocabulary and vocabulary != model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(vocabulary)
    if getattr(model.config, "pad_token_id", None) is None:  # an adapter has nowhere to record it
        model.config.pad_token_id = pad_id
    config = peft.PeftConfig.from_pretrained(name, **where)
    config.inference_mode = True
    if config.task_type in ("CAUSAL_LM", "SEQ_2_SEQ_LM") and not model.can_generate():
        config.task_type = None
    model = peft.get_peft_model(model, config)
    wanted = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    stored = adapter_weights(name, where)
    peft.set_peft_model_state_dict(model, wanted | stored)
    vars(model)["absent_weights"] = sorted(set(wanted) - set(stored))
    return model.requires_grad_(False)


class Made(NamedTuple):
    """What the user's code gave, and what was seen while it ran."""

    value: Any
    factory: Any  # the class or function that returned it, if one did
    names: dict[str, Any]  # all that its file defines
    restored: dict[int, bool]  # see `watching_loads`


def made_by(find: Callable[[], tuple[Any, dict[str, Any]]]) -> Made:
    """What `find` gives, or what that returns if it is a class or takes no arguments."""
    with watching_loads() as restored:
        found, names = find()
        builds = inspect.isclass(found) or (inspect.isfunction(found) and not takes_input(found))
        return Made(found() if builds else found, found if builds else None, names, restored)


def made_in_file(path: str, source: str | None, name: str) -> Made:
    """Run a Python file, and take `name` from it."""
    file = types.ModuleType(f"audited_{Path(path).stem}")
    file.__file__, sys.modules[file.__name__] = path, file
    sys.path.insert(0, str(Path(path).parent))

    def find() -> tuple[Any, dict[str, Any]]:
        exec(compile(source or Path(path).read_bytes(), path, "exec"), vars(file))
        return operator.attrgetter(name)(file), vars(file)

    return made_by(find)


def model_and_tokenizer(value: Any) -> tuple[Any, Any]:
    """The module and the tokenizer, if any, in a module, a function, a pair or a pipeline."""
    found, tokenizer = value if isinstance(value, tuple) and len(value) == 2 else (value, None)
    if not isinstance(found, nn.Module) and type(found).__name__.endswith("Pipeline"):
        found, tokenizer = found.model, found.tokenizer
    if not callable(found) or isinstance(found, type):
        raise TypeError(f"it is a {type(found).__name__}, not a module or a function")
    return found if isinstance(found, nn.Module) else Function(found), tokenizer


def model_of(made: Made, dtype: str | None, device: str | None) -> Any:
    """The module, with a record of the weights that were and were not restored, and of what came with it."""
    model, tokenizer = model_and_tokenizer(made.value)
    states = {name: made.restored.get(id(p)) for name, p in model.named_parameters()}
    beside = made.names | ({} if tokenizer is None else {"tokenizer": tokenizer})
    vars(model).update(
        absent_weights=[name for name, restored in states.items() if restored is False],
        restored_weights=[name for name, restored in states.items() if restored],
        came_with=lambda: beside,  # a function, which copies leave alone
    )
    return model.to(device=device, dtype=dtype and getattr(torch, dtype)) if dtype or device else model


def load_from_file(path: str, source: str | None, name: str, dtype: str | None, device: str | None) -> Any:
    """The model that `name` is, or returns, in a Python file."""
    return model_of(made_in_file(path, source, name), dtype, device)


def takes_input(function: Any) -> bool:
    """Whether a function is itself a model, and not something that builds one."""
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return any(p.default is p.empty or p.name in ("input_ids", "ids", "texts") for p in named or parameters)


def load_pickled() -> Any:
    """The audited model was in memory. Save it with torch.save(model, FILE), or call reproduce(model)."""
    if len(sys.argv) != 2:
        print(load_pickled.__doc__, f"Usage: python {sys.argv[0]} FILE", sep="\n", file=sys.stderr)
        sys.exit(2)
    return torch.load(sys.argv[1], weights_only=False)
