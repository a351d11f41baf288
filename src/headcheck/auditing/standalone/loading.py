"""Load each kind of model as its users do. `absent_weights` lists what its checkpoint lacked."""

import contextlib
import inspect
import json
import operator
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from headcheck.auditing.standalone.calling import FunctionModule
from headcheck.auditing.standalone.containing import until_it_trains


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
        where = {"revision": options.pop("revision", None), "allow_patterns": f"{subfolder}/*"}
        name = str(huggingface_hub.snapshot_download(name, **where))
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


class StoredClassifier(nn.Module):
    """BERT or GPT-2 under a linear head, with the stored names for its layers."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        config = json.loads(Path(folder, "config.json").read_bytes())
        self.sizes, self.pool = config["tl_backbone"], config["tl_head"]["pool"]
        self.causal = config["tl_arch"] == "gpt"
        weights = load_file(Path(folder, "model.safetensors"))
        for name in [key.removesuffix(".weight") for key in weights if key.endswith(".weight")]:
            shape, parent = weights[f"{name}.weight"].shape, self.get_submodule("")
            *path, last = name.split(".")
            for part in path:
                if not hasattr(parent, part):
                    parent.add_module(part, nn.Module())
                parent = parent.get_submodule(part)
            if last.endswith("norm"):
                parent.add_module(last, nn.LayerNorm(shape[0], 1e-5 if self.causal else 1e-12))
            elif "emb" in last:
                parent.add_module(last, nn.Embedding(*shape[:2]))
            else:
                parent.add_module(last, nn.Linear(*shape[::-1]))
        self.load_state_dict(weights)

    def attend(self, attn: Any, x: Tensor, visible: Tensor) -> Any:
        """Multi-head attention over the positions that are `visible`."""
        heads = (self.sizes["n_heads"], -1)
        q, k, v = (p(x).unflatten(2, heads).transpose(1, 2) for p in (attn.q_proj, attn.k_proj, attn.v_proj))
        return attn.out_proj(F.scaled_dot_product_attention(q, k, v, visible).transpose(1, 2).flatten(2))

    def forward(self, ids: Tensor, attn_mask: Tensor, token_type_ids: Any = None, labels: Any = None) -> Any:
        net: Any = self.backbone
        mask, length = attn_mask.bool(), ids.shape[1]
        x = net.tok_emb(ids) + net.pos_emb.weight[:length]
        if not self.causal:
            x = net.emb_norm(x + net.type_emb(ids * 0 if token_type_ids is None else token_type_ids))
        elif (~mask[:, :-1] & mask[:, 1:]).any():
            raise ValueError("a decoder cannot see the mask: pad on the right")
        for layer in (net.layers.get_submodule(str(i)) for i in range(self.sizes["n_layers"])):
            if self.causal:
                x = x + self.attend(layer.attn, layer.attn_norm(x), mask.new_ones(length, length).tril())
                x = x + layer.ff_out(F.gelu(layer.ff_in(layer.ff_norm(x)), approximate="tanh"))
            else:
                x = layer.attn_norm(x + self.attend(layer.attn, x, mask[:, None, None, :]))
                x = layer.ff_norm(x + layer.ff_out(F.gelu(layer.ff_in(x))))
        h = net.final_norm(x) if self.causal else x
        read = {"cls": slice(1), "mean": slice(None), "last": slice(-1, None)}[self.pool]
        pooled_rows = [row[real][read].float().mean(dim=0) for row, real in zip(h, mask, strict=True)]
        logits = self.get_submodule("classifier")(torch.stack(pooled_rows).to(h.dtype))
        return logits, None if labels is None else F.cross_entropy(logits, labels)


def load_directory(folder: str, dtype: str | None, device: str) -> Any:
    """Load a classifier directory without the reference."""
    return StoredClassifier(folder).to(device, getattr(torch, dtype or "float32"))


@contextlib.contextmanager
def watching_loads() -> Iterator[dict[int, bool]]:
    """Record, by each parameter's `id`, whether any `load_state_dict` that covered it had a value for it."""
    restored: dict[int, bool] = {}
    kept = []  # so that no id is used twice
    plain_load = nn.Module.load_state_dict

    def load(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = plain_load(module, *args, **kwargs)
        missing = set(result.missing_keys)
        for name, p in module.named_parameters():
            restored[id(p)] = restored.get(id(p), False) or name not in missing
            kept.append(p)
        return result

    with mock.patch.object(nn.Module, "load_state_dict", load):
        yield restored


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


def made_in_file(path: str, name: str, source: str | None = None, args: Sequence[str] = ()) -> Made:
    """Run a Python file with these arguments until it begins to train, and take `name` from it."""
    file = types.ModuleType(f"audited_{Path(path).stem}")
    file.__file__, sys.modules[file.__name__] = path, file
    if (folder := str(Path(path).parent)) not in sys.path[:1]:
        sys.path.insert(0, folder)

    def find() -> tuple[Any, dict[str, Any]]:
        with until_it_trains():
            exec(compile(source or Path(path).read_bytes(), path, "exec"), vars(file))
        return operator.attrgetter(name)(file), vars(file)

    with mock.patch.object(sys, "argv", [path, *args]):
        return made_by(find)


def model_and_tokenizer(value: Any) -> tuple[Any, Any]:
    """The module and the tokenizer, if any, in a module, a function, a pair or a pipeline."""
    found, tokenizer = value if isinstance(value, tuple) and len(value) == 2 else (value, None)
    if not isinstance(found, nn.Module) and type(found).__name__.endswith("Pipeline"):
        found, tokenizer = found.model, found.tokenizer
    if not callable(found) or isinstance(found, type):
        raise TypeError(f"it is a {type(found).__name__}, not a module or a function")
    return found if isinstance(found, nn.Module) else FunctionModule(found), tokenizer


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


def load_from_file(dtype: str | None, device: str | None, **file: Any) -> Any:
    """The model that `name` is, or returns, in a Python file."""
    return model_of(made_in_file(**file), dtype, device)


def load_run(**file: Any) -> Any:
    """The run that `name` is, or returns, in a Python file."""
    if not file:
        print("The run was in memory: import this, and call reproduce(make).", file=sys.stderr)
        sys.exit(2)
    return made_in_file(**file).value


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
