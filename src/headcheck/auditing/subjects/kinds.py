"""Recognise what kind of model is under audit, from its classes, its outputs and its loss."""

import contextlib
import re

from torch import nn

from headcheck.auditing.check import ModelError, Skip
from headcheck.auditing.standalone.calling import is_a, is_stock
from headcheck.auditing.standalone.measurements import before_the_change
from headcheck.auditing.subjects.formulas import SOFT, Formula
from headcheck.auditing.subjects.losses import Form, labels_of, match_of, span_outputs
from headcheck.auditing.subjects.model import Model
from headcheck.support.errors import UsageError

LANGUAGE_MODELS = ("causal-lm", "masked-lm", "seq2seq-lm")
_STATED = {"regression": "regression", "multi_label_classification": "multi-label"}


def _loss(s: Model) -> tuple[Form | None, Formula | None]:
    form = formula = None
    with contextlib.suppress(Skip, ModelError):
        form = labels_of(s).form
        formula = match_of(s).formula
    return form, formula


def _own_name(s: Model) -> str:
    inner = s.model.function if s.is_function else s.model
    return f"{type(inner).__name__} {getattr(inner, '__name__', '')}"


def shifts_its_labels(s: Model) -> bool:
    """Whether the model must shift labels itself: it makes them, or calls them `labels`.

    Code that calls them `targets` or `y` mostly has a data loader that has shifted them.
    """
    return labels_of(s).form is Form.INPUTS or bool(re.search(r"\blabels(=|['\"]:)", s.meter.call["loss"]))


def _declared_direction(s: Model) -> str | None:
    """Causal or masked, if the name of the model's class or of a stock head inside it says."""
    for module in s.model.modules():
        if module is not s.model and not is_a(module, "transformers", "PreTrainedModel"):
            continue
        name = _own_name(s) if module is s.model else type(module).__name__
        config = vars(module).get("config")
        if getattr(config, "model_type", "") in ("xlm", "flaubert", "xlnet") and "LMHead" in name:
            return "causal-lm" if getattr(config, "causal", False) else "masked-lm"
        if re.search("Masked|MLM|mlm|ForPreTraining", name):
            return "masked-lm"
        if re.search("Causal|LMHead|DoubleHeads|Autoregressive|NextToken", name):
            return "causal-lm"
        if module is s.model and re.search("GPT|Decoder", name):
            return "causal-lm"
    return None


def _direction(s: Model) -> str:
    """Whether a model that predicts tokens is causal or masked."""
    if declared := _declared_direction(s):
        return declared
    other = s.changed_at(s.sample, [s.length - 1])
    sees_end = s.meter.measure(before_the_change, batch=s.sample, other=other, keep=1).wrong
    form, formula = _loss(s)
    if not sees_end or s.unfit or (formula and formula.shift):
        return "causal-lm"
    if s.vocabulary.has_mask_token() or (form is Form.TAGS and formula and shifts_its_labels(s)):
        return "masked-lm"
    if s.vocabulary.tokenizer is not None and re.search("LM|LanguageModel", _own_name(s)):
        return "causal-lm"
    raise UsageError(
        f"{s.name}: is it a masked language model, or a causal one? Each position sees the whole row, "
        "which is right for the first and a fault in the second. Say which with --kind masked-lm or --kind "
        "causal-lm"
    )


def named_reward(s: Model) -> bool:
    """Whether the user, or the name of the model or of its head, says that it gives rewards."""
    names = f"{_own_name(s)} {' '.join(s.anatomy.head)} {s.name.rpartition(':')[2]}"
    if not is_stock(s.model) and not s.per_token and re.search(r"\b(score|v_head|value_head)\b", names):
        return True
    return s.options.kind == "reward" or bool(re.search(r"reward|(?-i:RM)\b|preference", names, re.I))


def _of_tokens(s: Model) -> str:
    if s.predicts_tokens:
        return "seq2seq-lm" if s.decodes else _direction(s)
    if span_outputs(s) or _loss(s)[0] is Form.SPANS:
        return "question-answering"
    if named_reward(s) and s.width == 1 and not is_stock(s.model):
        return "reward"
    return "token-classifier" if s.anatomy.own_head else "backbone"


def _of_one_number(s: Model) -> str:
    if is_a(s.model, "sentence_transformers"):
        return "cross-encoder"
    if named_reward(s):
        return "reward"
    form, formula = (None, None) if is_stock(s.model) else _loss(s)
    if s.problem_type == "regression" or (formula and formula.regression):
        return "regression"
    if form or any(isinstance(module, nn.RNNBase) for module in s.model.modules()):
        return "sequence-classifier"
    if s.anatomy.causal:
        return "reward"
    return "cross-encoder" if s.takes_pairs else "sequence-classifier"


def kind_of(s: Model) -> str:
    """One of `options.KINDS`, or "backbone"."""
    if stated := s.options.kind:
        if stated in (*LANGUAGE_MODELS, "question-answering") and s.pools:
            raise UsageError(f"--kind {stated}: {s.name} does not give an output for each token")
        return stated
    if not s.pools:
        return _of_tokens(s)
    if s.width == 1:
        return _of_one_number(s)
    if s.problem_type in _STATED:
        return _STATED[s.problem_type]
    form, formula = (None, None) if is_stock(s.model) else _loss(s)
    if form is Form.VECTORS and formula is not SOFT:
        return "regression" if formula and formula.regression else "multi-label"
    if form is None and (hasattr(s.model, "encode") or not (s.anatomy.own_head or s.width < 16)):
        return "embedding"
    return "sequence-classifier"
