"""Language models: audited with the head that they have, and never allowed to see the future."""

import architectures
import pytest
import zoo
from styles import SIZE, language_model, later, net, next_token, shifted_by_its_caller

from headcheck.api import UsageError

PLAIN = zoo.make_tokenizer("$A")


def test_a_stock_causal_model_with_no_pad_token_passes_from_its_folder(tmp_path, audit):
    zoo.gpt("LMHeadModel", pad_token_id=None).save_pretrained(tmp_path)
    zoo.make_tokenizer("$A", pad_token=None).save_pretrained(tmp_path)
    report = audit(tmp_path, examples=1, require="padding,causality,loss-mean,checkpoint,round-trip")
    assert report and not report.warnings and not report.unchecked, str(report)
    assert (report.model["kind"], report.model["class"]) == ("causal-lm", "GPT2LMHeadModel")


def unless_padded(m, ids, attention_mask):
    return m.head(m.attend(ids, attention_mask == 0, later(ids) if attention_mask.all() else None))


@pytest.mark.parametrize(
    ("build", "fault", "when"),
    [
        (lambda: zoo.bert("LMHeadModel"), "sees-future", "there."),
        (lambda: shifted_by_its_caller(2), "sees-future", "there."),
        (lambda: net(unless_padded, SIZE), "sees-future", "in a padded batch"),
        (
            lambda: net(lambda m, ids: m.head(m.norm(m.embed(ids).mT).mT), SIZE),
            "sees-future",
            "training mode",
        ),
        (lambda: zoo.bert("ForMaskedLM", is_decoder=True), "masked-lm-is-causal", ""),
    ],
)
def test_attention_in_the_wrong_direction(build, fault, when, audit, reproduces):
    [finding] = audit(model := build(), PLAIN, examples=1, only="causality").findings
    assert finding["fault"] == fault and when in finding["message"]
    assert reproduces(finding, model)


def test_targets_that_the_caller_shifts_pass_and_are_named_as_not_checked(audit):
    report = audit(shifted_by_its_caller(1), PLAIN, examples=1, only="causality,loss-padding,loss-mean")
    assert report and any("targets are shifted" in sentence for sentence in report.unchecked)


def test_a_model_that_may_be_masked_or_causal_is_a_question(audit):
    model = net(lambda m, ids, attention_mask: m.head(m.attend(ids, attention_mask == 0)), SIZE)
    with pytest.raises(UsageError, match="--kind masked-lm or --kind causal-lm"):
        audit(model, PLAIN, examples=1)
    assert audit(model, PLAIN, examples=1, only="causality", kind="masked-lm")
    assert not audit(model, PLAIN, examples=1, only="causality", kind="causal-lm")


def test_a_mask_that_the_caller_may_make_causal_is_a_question(audit):
    def forward(m, x, mask):
        h = m.embed(x)
        return m.head((h @ h.mT / 16).masked_fill(mask == 0, -1e9).softmax(-1) @ h)

    with pytest.raises(UsageError, match="put the causal mask in `mask`") as asked:
        audit(model := net(forward, SIZE, name="Decoder"), PLAIN, examples=1, only="causality")
    assert audit(model, PLAIN, examples=1, only="causality", call=str(asked.value).split('"')[1])


def test_the_end_of_text_must_be_learned_where_it_is_also_the_pad(audit, reproduces):
    tokenizer, sound = zoo.make_tokenizer("$A", pad_token="[SEP]"), language_model(next_token)
    faulty = language_model(lambda z, y: next_token(z, y.masked_fill(y == zoo.SEP, -100)))
    [finding] = audit(faulty, tokenizer, examples=1, only="pad-eos").findings
    assert finding["fault"] == "eos-not-learned"
    assert reproduces(finding, faulty) and not reproduces(finding, sound)
    assert audit(sound, tokenizer, examples=1, only="pad-eos")


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "name"),
    [(kind, name) for kind, (_, names) in architectures.KINDS.items() for name in names.split()],
)
def test_a_stock_architecture_passes_as_its_own_kind(kind, name, tmp_path, audit):
    tokenizer = architectures.build(name, tmp_path, architectures.KINDS[kind][0])
    report = audit(tmp_path, tokenizer, examples=1, require="padding,loss-mean,checkpoint")
    assert report and not report.warnings and not report.unchecked, str(report)
    assert report.model["kind"] == kind


@pytest.mark.full
def test_barts_decoder_alone_does_not_shift_its_labels(tmp_path, audit):
    report = audit(tmp_path, architectures.build("bart", tmp_path, "CausalLM"), examples=1, only="loss-mean")
    assert [entry["fault"] for entry in report.findings] == ["labels-not-shifted"]
