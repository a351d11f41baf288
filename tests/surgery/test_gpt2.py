"""`load_gpt2` against transformers. With `-m full -s` it prints the figures in docs/guides/gpt2.md."""

import math

import huggingface_hub
import pytest
import torch
import transformers

from headcheck.impl import surgery
from headcheck.impl.gpt2_weights import load_gpt2
from headcheck.properties.strategies import widen

GPT2 = "openai-community/gpt2"
TEXTS = [
    "This movie is terrible",
    "A warm, funny and beautifully acted film that I would gladly watch again.",
    "I left after twenty minutes.",
    "Wonderful!",
    "The plot makes no sense, the jokes fall flat, and it goes on for nearly three hours.",
    "One of the best things that I have seen this year",
    "Dull from start to finish.",
    "The cast is superb, and the ending is earned.",
]
LABELS = [0, 1] * 4


@pytest.mark.parametrize("form", ["language model", "bare model", "saved file"])
def test_a_tiny_random_gpt2(form, tmp_path):
    sizes = {"vocab_size": 13, "n_positions": 7, "n_embd": 12, "n_head": 3, "n_layer": 11, "n_inner": 10}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    theirs = widen(transformers.GPT2LMHeadModel(config).double().eval())
    if form == "saved file":
        theirs.save_pretrained(tmp_path)
        ours = load_gpt2(tmp_path / "model.safetensors", n_heads=3)
    else:
        ours = load_gpt2((theirs if form == "language model" else theirs.transformer).state_dict(), n_heads=3)
    ids = torch.tensor([[0, 5, 12, 3, 3, 8, 1], [7, 1, 0, 0, 9, 2, 4]])
    hidden = theirs.transformer(ids).last_hidden_state
    torch.testing.assert_close(ours.hidden(ids), hidden, rtol=0, atol=1e-11)

    # transformers takes the prompt mask as labels of -100, shifts them itself, and computes in float32.
    mask = torch.tensor([[1] * 7, [1] * 5 + [0] * 2])
    labels = ids.masked_fill(~surgery.response_mask(ids, [4, 2], mask), -100)
    loss = surgery.instruction_loss(ours(ids), ids, [4, 2], mask)
    assert loss.item() == pytest.approx(theirs(ids, attention_mask=mask, labels=labels).loss.item(), rel=1e-6)


@pytest.fixture(scope="module")
def batch():
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2, pad_token="<|endoftext|>")
    encoded = tokenizer(TEXTS, padding=True, return_tensors="pt")
    return encoded["input_ids"], encoded["attention_mask"]


@pytest.fixture
def real():
    return load_gpt2(huggingface_hub.hf_hub_download(GPT2, "model.safetensors"))


@pytest.mark.full
@torch.no_grad()
def test_real_hidden_states(real, batch):
    ids, mask = batch
    theirs = transformers.GPT2Model.from_pretrained(GPT2)
    # One float32 rounding of the largest state is 1.5e-5.
    for dtype, bound in [(torch.float32, 1e-3), (torch.float64, 1e-11)]:
        expected = theirs.to(dtype)(ids, attention_mask=mask).last_hidden_state[mask.bool()]
        gap = (real.to(dtype).hidden(ids)[mask.bool()] - expected).abs().max()
        print(f"{dtype}: {len(expected)} tokens, states up to {expected.abs().max():.0f}, apart by {gap:.1e}")
        assert gap < bound


@pytest.mark.full
@torch.no_grad()
def test_real_step_zero_needs_the_small_head(real, batch):
    pooled = surgery.last_token(real.hidden(batch[0]), batch[1])
    passed = []
    for scale in (1, math.sqrt(768)):
        reports = [surgery.step_zero(surgery.new_head(768, 2, s)(pooled) * scale, LABELS) for s in range(100)]
        losses = torch.tensor([report["loss"] for report in reports])
        passed.append(sum(report["passed"] for report in reports))
        print(f"x {scale:.1f}: {passed[-1]} pass, median {losses.median():.3f}, worst {losses.max():.3f}")
    print(f"mean norm of the pooled states: {pooled.norm(dim=1).mean():.0f}")
    assert passed[0] == 100 and passed[1] < 50


@pytest.mark.full
def test_real_optimizer_state(real, batch):
    model = surgery.GPTClassifier(real, 2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    for regime, held in [
        ("head", 12_304),
        ("tail", 56_727_568),
        ("full", 995_530_768),
        ("head", 995_530_768),
    ]:
        surgery.freeze(model, regime)
        torch.nn.functional.cross_entropy(model(batch[0][:1, :4]), torch.tensor(LABELS[:1])).backward()
        gradients = sum(p.grad.nbytes for p in model.parameters() if p.grad is not None)
        optimizer.step()
        optimizer.zero_grad()
        assert (gradients, surgery.moment_bytes(optimizer)) == (surgery.audit(model)["gradient_bytes"], held)
