"""Tiny models in plain torch, written in the many styles in which people write them."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from zoo import VOCABULARY, WIDTH, mean

SIZE = len(VOCABULARY)


class Net(nn.Module):
    """Layers from which a `forward` takes what it needs."""

    def __init__(self, outputs, batch_first):
        super().__init__()
        self.embed = nn.Embedding(SIZE, WIDTH)
        self.rnn = nn.LSTM(WIDTH, WIDTH, batch_first=batch_first)
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, batch_first=batch_first)
        self.encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=batch_first)
        self.norm = nn.BatchNorm1d(WIDTH)
        self.head, self.other_head = nn.Linear(WIDTH, outputs), nn.Linear(WIDTH, 2)

    def attend(self, ids, pads=None, hidden=None):
        return self.encoder(self.embed(ids), hidden, pads)

    def classify(self, ids, mask):
        return self.head(mean(self.embed(ids), mask))


def net(forward, outputs=3, batch_first=True, name="Net", **methods):
    torch.manual_seed(0)
    return type(name, (Net,), {"forward": forward, **methods})(outputs, batch_first)


def real(ids, lengths):
    return torch.arange(ids.shape[1]) < lengths[:, None]


def later(ids, start=1):
    return torch.ones(ids.shape[1], ids.shape[1]).triu(start).bool()


def sorted_and_time_first(self, text, text_lengths):
    return self.head(self.rnn(pack_padded_sequence(self.embed(text), text_lengths))[1][0][-1])


def unpacking_tagger(self, words, lens):
    packed = pack_padded_sequence(self.embed(words), lens, batch_first=True, enforce_sorted=False)
    return self.head(pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0])


def unpacked(self, x, lengths):
    return self.head(self.rnn(self.embed(x))[1][0][-1])


def shifted_by_its_caller(start):
    """Without targets it computes only the last position, and it ignores -1."""

    def forward(self, idx, targets=None):
        h = self.attend(idx, hidden=later(idx, start))
        if targets is None:
            return self.head(h[:, [-1]]), None
        logits = self.head(h)
        return logits, token_loss(logits, targets, ignore_index=-1)

    return net(forward, SIZE, name="GPT")


def token_loss(logits, labels, **options):
    return F.cross_entropy(logits.transpose(1, 2), labels, **options)


def next_token(logits, labels, **options):
    return token_loss(logits[:, :-1], labels[:, 1:], **options)


def language_model(loss):
    def forward(self, input_ids, attention_mask=None, labels=None):
        logits = self.head(self.attend(input_ids, hidden=later(input_ids)))
        return {"logits": logits} if labels is None else {"logits": logits, "loss": loss(logits, labels)}

    return net(forward, SIZE)


def headed(outputs, loss, finish=nn.Identity()):  # noqa: B008
    def forward(self, ids, mask, labels=None):
        scores = finish(self.classify(ids, mask))
        return scores if labels is None else (loss(scores, labels), scores)

    return net(forward, outputs)


def answering(loss):
    def forward(self, input_ids, attention_mask, start_positions=None, end_positions=None):
        logits = self.head(self.embed(input_ids)).unbind(-1)
        return logits if start_positions is None else (loss(*logits, start_positions, end_positions), *logits)

    return net(forward, 2)


def with_margin(lead):
    return lambda r_chosen, r_rejected, margin=None: -F.logsigmoid(lead(r_chosen - r_rejected, margin)).mean()


def dpo(loss):
    def named(policy_chosen_logps, policy_rejected_logps, ref_chosen_logps, ref_rejected_logps, beta=0.1):
        return loss(policy_chosen_logps - policy_rejected_logps, ref_chosen_logps - ref_rejected_logps, beta)

    return named
