"""A model is called as its author calls it, and a doubt is a question."""

import pytest
import torch
import torch.nn.functional as F
import zoo
from styles import SIZE, net, real, sorted_and_time_first, unpacked, unpacking_tagger
from torch import nn

from headcheck.api import UsageError


def faults(report):
    return {entry["fault"] for entry in report.findings}


# By the call that must be inferred.
SOUND = {
    "model(text=ids.T, text_lengths=lengths)": lambda: net(sorted_and_time_first, 1, batch_first=False),
    "model(words=ids, lens=lengths)": lambda: net(unpacking_tagger),
    "model(x=ids, lengths=lengths)": lambda: net(
        lambda m, x, lengths: m.classify(x, torch.arange(lengths.max()) < lengths[:, None])
    ),
    "model(src=ids.T, src_key_padding_mask=pads)": lambda: net(
        lambda m, src, src_mask=None, src_key_padding_mask=None: m.head(
            m.attend(src, src_key_padding_mask)[0]
        ),
        batch_first=False,
    ),
    "model(x=ids, mask=pads)": lambda: net(lambda m, x, mask: m.head(m.attend(x, mask)[:, 0])),
    "model(x=ids, padding_mask=mask.bool())": lambda: net(
        lambda m, x, padding_mask: m.head(m.attend(x, ~padding_mask)[:, 0])
    ),
    "model(a=ids, n=lengths)": lambda: net(lambda m, a, n: m.classify(a, real(a, n))),
    "model(x=ids, keep=mask)": lambda: net(
        lambda m, x, keep=None: m.classify(x, torch.ones_like(x) if keep is None else keep)
    ),
    "model({'tokens': ids, 'is_pad': pads})": lambda: net(lambda m, b: m.classify(b["tokens"], ~b["is_pad"])),
    "model(Fields({'input_ids': ids, 'attention_mask': mask}))": lambda: net(
        lambda m, batch: m.classify(batch.input_ids, batch.attention_mask)
    ),
    "model((ids, mask))": lambda: net(lambda m, x: m.classify(x[0], x[1])),
    "model(x=ids)": lambda: net(lambda m, x: m.head(m.rnn(m.embed(x))[0].flatten(0, 1))),
}


@pytest.mark.parametrize("call", SOUND)
def test_a_sound_model_passes_and_its_call_is_shown(call, audit):
    report = audit(SOUND[call](), zoo.tokenizer, examples=1, only="padding,batch-company")
    assert report.model["calls"] == [call] and call in str(report)
    assert report, str(report)


@pytest.mark.parametrize(
    ("forward", "fault"),
    [
        (unpacked, "rnn-reads-padding"),
        (lambda m, src, src_key_padding_mask: m.head(m.attend(src)[:, 0]), "mask-ignored"),
        (lambda m, x, pad_mask: m.head(m.attend(x, pad_mask).mean(1)), "padding-in-mean"),
        (lambda m, ids, attention_mask: m.head(m.attend(ids, attention_mask.bool())[:, 0]), "mask-inverted"),
        (lambda m, b: m.head(m.embed(b["text"]).sum(1) / b["length"][:, None]), "padding-in-mean"),
    ],
)
def test_a_fault_is_named_whatever_the_call(forward, fault, audit, reproduces):
    report = audit(model := net(forward), zoo.tokenizer, only="padding")
    assert faults(report) == {fault}
    assert reproduces(report.findings[0], model)


def test_a_doubt_is_a_question_that_a_stated_call_answers(audit):
    model = net(lambda m, a, b: m.head(m.embed(a).mean(1) + b.float().mean(1, keepdim=True)))
    with pytest.raises(UsageError, match=r'what does `b` hold\?.* --call "model\(a=ids, b=pads\)"'):
        audit(model, zoo.tokenizer)
    assert not audit(model, zoo.tokenizer, call="model(a=ids, b=pads)", only="padding")

    model = net(lambda m, ids, mask, age: m.classify(ids, mask) + age)
    with pytest.raises(UsageError, match="what does `age` take"):
        audit(model, zoo.tokenizer)
    assert audit(model, zoo.tokenizer, call="model(ids, mask, torch.ones(1))", only="padding")


def test_axes_that_fit_both_ways_are_a_question(audit):
    with pytest.raises(UsageError, match=r"\[B, T\] or as \[T, B\]"):
        audit(net(lambda m, x: m.head(m.rnn(m.embed(x))[0]), batch_first=False), zoo.tokenizer)


@pytest.mark.parametrize(
    ("call", "cause"),
    [("model(ids", "not a Python expression"), ("model(tokens)", "no input 'tokens'"), ("ids", "must call")],
)
def test_a_bad_call_is_refused(call, cause, audit):
    with pytest.raises(UsageError, match=cause):
        audit(zoo.Classifier(), call=call)


def test_a_model_with_no_mask_and_no_tokenizer_is_padded_with_the_id_that_it_ignores(audit):
    report = audit(net(lambda m, x: m.classify(x, x != 1)), only="padding")
    assert report and "with 1." in report.notes[-1]


def test_every_output_is_checked_or_named_as_not_checked(audit, reproduces):
    def forward(m, ids, mask):
        h = m.embed(ids)
        return {"logits": m.head(zoo.mean(h, mask)), "aux": [m.other_head(h.mean(1))], "pairs": h @ h.mT}

    report = audit(model := net(forward), zoo.tokenizer, only="padding")
    [finding] = report.findings
    assert finding["fault"] == "padding-in-mean" and "aux.0" in finding["message"]
    assert reproduces(finding, model)
    assert report.model["outputs"] == ["logits", "aux.0"]
    assert any("pairs" in sentence for sentence in report.unchecked)


def test_a_pass_says_what_was_not_checked(audit):
    report = audit(net(lambda m, ids, mask: m.classify(ids, mask)), zoo.tokenizer, examples=1)
    assert report and not report.warnings
    assert "loss-padding, loss-mean: the model takes no labels" in str(report).partition("Not checked")[2]
    assert not any("merge" in sentence for sentence in report.unchecked)  # it has no adapters


def dict_step(self, batch, batch_idx):
    return F.cross_entropy(self(batch["tokens"], batch["length"]), batch["target"])


def tuple_step(self, batch):
    x, y, lengths = batch  # the last two could be taken for each other
    return {"loss": F.cross_entropy(self(x, lengths), y)}


@pytest.mark.parametrize(
    ("step", "call"),
    [
        (dict_step, "model.training_step({'tokens': ids, 'length': lengths, 'target': labels}, 0)"),
        (tuple_step, "model.training_step((ids, labels, lengths))"),
    ],
)
def test_lightning(step, call, audit, reproduces):
    def module(finish, part):
        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.get_submodule(part).parameters())
            return [optimizer], [self.trainer.schedule]  # there is no trainer yet

        def forward(self, x, lengths):
            return finish(self.classify(x, real(x, lengths)))

        return net(forward, SIZE, training_step=step, configure_optimizers=configure_optimizers)

    faulty, fixed = module(nn.Softmax(-1), "embed"), module(nn.Identity(), "")
    report = audit(faulty, zoo.tokenizer, examples=1, only="loss-mean,optimizer")
    assert faults(report) == {"double-softmax", "not-in-optimizer"}
    assert report.model["calls"][1] == call
    assert all(reproduces(entry, faulty) and not reproduces(entry, fixed) for entry in report.findings)
    assert audit(fixed, zoo.tokenizer, examples=1, only="loss-mean", require="optimizer")


def test_a_sentence_model_is_called_with_its_prompts(tmp_path, audit, reproduces):
    from sentence_transformers import SentenceTransformer

    torch.manual_seed(0)
    zoo.gpt("Model").save_pretrained(tmp_path)
    zoo.make_tokenizer("$A").save_pretrained(tmp_path)
    model = SentenceTransformer(str(tmp_path), prompts={"query": "very sharp film "})
    model[0].auto_model.wpe.weight.data.zero_()  # so that left padding moves nothing
    model[1].include_prompt, model.tokenizer.padding_side = False, "left"
    assert audit(model, examples=1, only="encode")

    def leaving_out(count):
        def forward(features, **_):
            mask = features["attention_mask"].clone()
            mask[:, : count(features)] = 0
            return features | {"sentence_embedding": zoo.mean(features["token_embeddings"], mask)}

        return forward

    for count in (lambda features: features.get("prompt_length", 0), lambda features: 0):
        model[1].forward = leaving_out(count)
        [finding] = audit(model, examples=1, only="encode").findings
        assert finding["fault"] == "prompt-in-pooling" and reproduces(finding, model)
