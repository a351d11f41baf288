"""Loading each kind of model as its users do. `absent_weights` lists what its checkpoint lacked."""

import inspect
import sys
import types
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn

from headcheck.auditing.portable.calling import Function


def load_transformer(name: str, auto: str, dtype: str | None, device: str, **options: Any) -> Any:
    import transformers

    load = getattr(transformers, auto).from_pretrained
    model, info = load(name, dtype=dtype or "auto", output_loading_info=True, **options)
    model.absent_weights = sorted(info["missing_keys"])
    return model.to(device)


def load_sentence_model(name: str, kind: str, dtype: str | None, device: str, trust_remote_code: bool) -> Any:
    import sentence_transformers

    options = {"model_kwargs": {"dtype": dtype or "auto"}, "trust_remote_code": trust_remote_code}
    model = getattr(sentence_transformers, kind)(name, device=device, **options)
    return model.to(getattr(torch, dtype)) if dtype else model


def load_adapter(name: str, base: dict[str, Any], pad_id: int | None, vocabulary: int | None) -> Any:
    import peft

    model = load_transformer(**base)
    if vocabulary and vocabulary != model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(vocabulary)
    if getattr(model.config, "pad_token_id", None) is None:  # an adapter has nowhere to record it
        model.config.pad_token_id = pad_id
    config = peft.PeftConfig.from_pretrained(name)
    config.inference_mode = True
    if config.task_type not in ("SEQ_CLS", "TOKEN_CLS", "FEATURE_EXTRACTION", "QUESTION_ANS"):
        config.task_type = None
    model = peft.get_peft_model(model, config)
    wanted = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    stored = peft.load_peft_weights(name, device="cpu")
    peft.set_peft_model_state_dict(model, wanted | stored)
    vars(model)["absent_weights"] = sorted(set(wanted) - set(stored))
    return model.requires_grad_(False)


def load_from_file(path: str, source: str | None, name: str, dtype: str | None, device: str | None) -> Any:
    """What `name` is in a Python file, or what it returns if it is a class or takes no arguments."""
    file = types.ModuleType(f"audited_{Path(path).stem}")
    file.__file__, sys.modules[file.__name__] = path, file
    sys.path.insert(0, str(Path(path).parent))
    absent: set[int] = set()
    plain_load = nn.Module.load_state_dict

    def noting(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = plain_load(module, *args, **kwargs)
        absent.update(id(p) for key, p in module.named_parameters() if key in result.missing_keys)
        absent.difference_update(
            id(p) for key, p in module.named_parameters() if key not in result.missing_keys
        )
        return result

    with mock.patch.object(nn.Module, "load_state_dict", noting):
        exec(compile(source or Path(path).read_bytes(), path, "exec"), vars(file))
        found: Any = file
        for part in name.split("."):
            found = getattr(found, part)
        if inspect.isclass(found) or (inspect.isfunction(found) and not takes_input(found)):
            found = found()
    found, tokenizer = found if isinstance(found, tuple) else (found, None)
    if hasattr(found, "tokenizer") and not isinstance(found, nn.Module) and hasattr(found, "model"):
        found, tokenizer = found.model, found.tokenizer  # a pipeline
    if not callable(found):
        raise TypeError(f"{name} is a {type(found).__name__}, not a module or a function")
    model: Any = found if isinstance(found, nn.Module) else Function(found)
    names = [key for key, p in model.named_parameters() if id(p) in absent]
    beside = vars(file) | ({} if tokenizer is None else {"tokenizer": tokenizer})
    vars(model).update(absent_weights=names, came_with=lambda: beside)  # a function, which copies leave alone
    return model.to(device=device, dtype=dtype and getattr(torch, dtype)) if dtype or device else model


def takes_input(function: Any) -> bool:
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return any(p.default is p.empty or p.name in ("input_ids", "ids") for p in named or parameters)


def load_pickled() -> Any:
    """The audited model was in memory. Save it with torch.save(model, FILE), or call reproduce(model)."""
    if len(sys.argv) != 2:
        print(load_pickled.__doc__, f"Usage: python {sys.argv[0]} FILE", sep="\n", file=sys.stderr)
        sys.exit(2)
    return torch.load(sys.argv[1], weights_only=False)
