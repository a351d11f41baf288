"""Every fault that the audit can name, with its likely cause and its usual fix."""

from typing import NamedTuple


class Fault(NamedTuple):
    """What a report says of a fault, whatever the model."""

    cause: str
    fix: str


_MEAN = "torch.where(mask[..., None].bool(), h, 0).sum(1, dtype=torch.float32) / mask.sum(1, keepdim=True)"
_LAST = "Read the last real token: h[torch.arange(len(h)), mask.cumsum(1).argmax(1)]."
_OWN_PAD = (
    "Give the tokenizer a pad token that is not the end-of-text token (resize the embeddings if it "
    "is new), set model.config.pad_token_id = tokenizer.pad_token_id, and save both."
)

FAULTS = {
    "not-finite": Fault(
        "A weight is NaN or infinite, or an activation is too large for this dtype.",
        "Look for such weights in the checkpoint. If there are none, run in bfloat16 or float32.",
    ),
    "batch-axis": Fault(
        "The output does not have one entry for each row: squeeze() without an axis drops the batch "
        "axis of a batch of one, and a reduction or a broadcast over the wrong axis does the like.",
        "Name the axis, as in squeeze(-1), and reduce over positions (dim=1), never over rows.",
    ),
    "reward-shape": Fault(
        "Rewards are not [B]. Against anything of shape [B], rewards of [B, 1] broadcast to [B, B] "
        "without a word.",
        "Return one number for each row: score(h_last).squeeze(-1).",
    ),
    "constant-output": Fault(
        "The head is all zeros or saturated, or the input never reaches it.",
        "Check that the trained weights were loaded, and that the head is given the backbone's "
        "hidden states.",
    ),
    "dropout-in-eval": Fault(
        "Dropout is active in eval mode: F.dropout without training=self.training, a layer that "
        "eval() does not reach, or a function whose model was left in training mode.",
        "Use an nn.Dropout that is an attribute of the model, and call eval() before predicting.",
    ),
    "nondeterministic": Fault(
        "The forward pass draws random numbers in eval mode, or keeps state from one call to the next.",
        "Draw noise and update state only if self.training, and create layers in __init__.",
    ),
    "no-pad-id": Fault("No pad id is defined, so texts of different lengths cannot share a batch.", _OWN_PAD),
    "pad-id-out-of-range": Fault(
        "A pad token was added to the tokenizer, but the embedding table did not grow.",
        "Call model.resize_token_embeddings(len(tokenizer)), and save the model again.",
    ),
    "pad-id-mismatch": Fault(
        "The head finds the last token by the config's pad id, and the tokenizer pads with another id.",
        "Set model.config.pad_token_id = tokenizer.pad_token_id.",
    ),
    "pad-is-eos": Fault(
        "Pad and end-of-text share an id, and the head tells padding by id. So it takes a real "
        "end-of-text token for padding and reads the token before it, alone and padded alike.",
        f"{_OWN_PAD} Or find the last token by the mask. If no input of yours ends with that token, "
        "waive this.",
    ),
    "mask-ignored": Fault(
        "The attention mask does not reach the backbone, so real tokens attend to padding.",
        "Pass attention_mask on to the backbone. If the architecture takes none, batch rows of equal length.",
    ),
    "backbone-leak": Fault(
        "The backbone gets a mask, yet padding changes the hidden states of real tokens: the mask is "
        "inverted or too weak, or a convolution, a pooling or a normalisation runs over positions "
        "without it.",
        "Mask every step that mixes positions. In a stock architecture, batch rows of equal length.",
    ),
    "position-shift": Fault(
        "Positions are counted from the start of the padded row, so left padding moves every real token.",
        "Pad on the right, or pass position_ids = (mask.cumsum(1) - 1).clamp(min=0).",
    ),
    "padding-in-mean": Fault("The mean runs over every position, padding included.", f"Use {_MEAN}."),
    "padding-in-max": Fault(
        "The maximum runs over padding too, or over the zeros that were put in its place.",
        "Fill the padding with -inf before taking the maximum.",
    ),
    "divides-by-width": Fault(
        "The sum leaves padding out, but is divided by the padded length and not by the count of "
        "real tokens.",
        "Divide by mask.sum(1, keepdim=True).",
    ),
    "wrong-count": Fault(
        "The mean's divisor is off by one from the count of real tokens.",
        "Divide by mask.sum(1, keepdim=True).",
    ),
    "reads-last-position": Fault(
        "The head reads the last position, T - 1, which is a pad in every shorter row under right padding.",
        _LAST,
    ),
    "reads-first-position": Fault(
        "The head reads position 0, which is a pad under left padding.",
        "Pad on the right, or read the first real token: h[torch.arange(len(h)), mask.int().argmax(1)].",
    ),
    "assumes-right-padding": Fault(
        "The head takes mask.sum(1) - 1 for the last token's position, which holds only under right padding.",
        _LAST,
    ),
    "reads-past-end": Fault("The head reads one position past the last real token, which is a pad.", _LAST),
    "head-reads-padding": Fault(
        "The pooling depends on the padded positions, or on how many there are.",
        "Select the real positions by the mask before pooling; for attention pooling, mask before "
        "the softmax.",
    ),
    "padding-changes-output": Fault(
        "Padding reaches the output: the backbone gets no mask, or the pooling does not use it.",
        "Pass the mask to the backbone, and pool over the real positions only.",
    ),
    "rnn-reads-padding": Fault(
        "The recurrent layer is given the padded rows, so it runs on through the padding.",
        "Pack them: pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False).",
    ),
    "padding-in-half": Fault(
        "Padding is safe in float32 and not in this dtype: a mask value or a count is rounded.",
        "Mask with torch.finfo(dtype).min, and keep counts and positions as integers.",
    ),
    "prompt-in-pooling": Fault(
        "The prompt is not left out as declared. Under left padding it does not start at position 0.",
        "Count from each row's first real token: mask & (mask.cumsum(1) > prompt_length).",
    ),
    "padding-raises": Fault(
        "The model cannot run on a padded batch.", "Handle rows of different lengths by their mask."
    ),
    "reads-ids-under-mask": Fault(
        "The model tells padding by its id, not by the mask. Stock decoder heads do.",
        "Always pad with the model's own pad id, or find real tokens by the mask.",
    ),
    "rows-interact": Fault(
        "Something is computed across the batch: statistics or a softmax over rows, one row's length "
        "used for all, a reshape in place of a transpose, or rows sorted and not put back.",
        "Reduce over positions or features only, and index each row by its own mask.",
    ),
    "first-token-on-causal": Fault(
        "The head pools the first token of a causal model. That token sees nothing after it, so the "
        "rest of the text has no effect.",
        f"{_LAST} Or take the mean over real tokens.",
    ),
    "last-token-skipped": Fault(
        "The head reads a position before the last real token of a causal model, so the end has no effect.",
        _LAST,
    ),
    "wrong-pooling": Fault(
        "The pooling that runs is not the one that was declared.",
        "Make the code and the setting agree with how the head was trained.",
    ),
    "half-overflow": Fault(
        "The mean is summed in float16, where the sum overflows past 65,504 although the mean would fit.",
        f"Sum in float32: {_MEAN}.",
    ),
    "half-rounding": Fault(
        "The sum or the count is accumulated in half precision, where small terms are rounded away.",
        f"Sum in float32 and count in integers: {_MEAN}.",
    ),
    "nan-from-padding": Fault(
        "NaN or infinity at padded positions leaks into the output. Multiplying by the mask does not "
        "remove it, as NaN * 0 is NaN. It arises from overflow in half precision, and where "
        "attention is masked with -inf.",
        "Select, do not multiply: torch.where(mask[..., None].bool(), h, 0). Mask with "
        "torch.finfo(dtype).min.",
    ),
    "padding-in-loss": Fault(
        "Padded positions count in the loss, in its sum or in its divisor.",
        "Average over the positions where the mask is 1 and the label is not -100.",
    ),
    "loss-needs-ignore-labels": Fault(
        "The loss goes by the labels alone, not by the mask. Stock token classifiers do.",
        "Label all padding -100, as DataCollatorForTokenClassification does, or apply the mask in the loss.",
    ),
    "ignore-index-counted": Fault(
        "Positions labelled -100 count in the loss: as a class, or in its divisor.",
        "Use cross_entropy(..., ignore_index=-100) with the labels as they are, and its own mean.",
    ),
    "loss-is-sum": Fault(
        "The loss is summed, not averaged, so the step size grows with the batch.", 'Use reduction="mean".'
    ),
    "loss-not-mean": Fault(
        "The rows' losses are not averaged: often [B, 1] is broadcast against [B], or the divisor is wrong.",
        "Give outputs and targets one shape, compute a loss for each row, and take the mean last.",
    ),
    "double-softmax": Fault(
        "Probabilities are given to a cross-entropy that applies softmax itself.",
        "Give the loss the raw logits.",
    ),
    "double-sigmoid": Fault(
        "Probabilities are given to a loss that applies the sigmoid itself.", "Give the loss the raw logits."
    ),
    "wrong-activation": Fault(
        "The loss is given scores of another kind than it expects, such as logits for nll_loss.",
        "Give the raw logits to cross_entropy, or their log_softmax to nll_loss.",
    ),
    "softmax-wrong-axis": Fault(
        "The softmax runs over rows or positions, not over the classes.", "Take it over the last axis."
    ),
    "softmax-for-multi-label": Fault(
        "A softmax makes the labels compete, though several may be true at once.",
        "Give the raw logits to binary_cross_entropy_with_logits.",
    ),
    "loss-sign": Fault(
        "The loss falls as the predictions get worse.",
        "Minimise the negative log-likelihood, not the likelihood.",
    ),
    "constant-loss": Fault(
        "The loss does not depend on the labels, as with a softmax over one class.",
        "With one output, use binary_cross_entropy_with_logits or mse_loss.",
    ),
    "targets-truncated": Fault(
        "Regression targets are cast to integers.", "Keep them as floats: labels.to(logits.dtype)."
    ),
    "labels-not-shifted": Fault(
        "The labels are not shifted, so each position is scored against its own token and learns to copy it.",
        "Score logits[:, :-1] against labels[:, 1:]. If your collator shifts them, waive this. A Trainer's "
        "label smoothing shifts only for the classes that it knows.",
    ),
    "labels-misaligned": Fault(
        "Logits are scored against the wrong positions: shifted twice, the wrong way or needlessly, or "
        "reshaped.",
        "Shift once, within each row, and only in a causal model. Use transpose to move an axis.",
    ),
    "span-mixed-up": Fault(
        "The start and the end of the span are not each scored against their own position.",
        "Average cross_entropy(start_logits, starts) and cross_entropy(end_logits, ends).",
    ),
    "eos-not-learned": Fault(
        "The loss tells padding by its id, so the model never learns to end a text.",
        "Label padding -100 by the attention mask, not by its id.",
    ),
    "sees-future": Fault(
        "The causal mask is missing, is off by one or is replaced by the padding mask, or a layer mixes "
        "positions.",
        "Combine the padding mask with a lower-triangular one. For BERT-like models, set is_decoder=True.",
    ),
    "masked-lm-is-causal": Fault(
        "The attention is causal, so a masked token cannot use the words after it.",
        "Set is_decoder=False, or remove the causal mask.",
    ),
    "margin-broadcast": Fault(
        "A margin of [B] is subtracted from rewards of [B, 1], so each pair meets every margin.",
        "Flatten the rewards first, or use margin.view_as(r_chosen - r_rejected).",
    ),
    "margin-misapplied": Fault(
        "The margin does not raise the lead that the chosen answer needs.",
        "Use -F.logsigmoid(r_chosen - r_rejected - margin).mean().",
    ),
    "reference-misused": Fault(
        "The policy is not measured against the reference, answer by answer.",
        "Use -F.logsigmoid(beta * ((chosen - ref_chosen) - (rejected - ref_rejected))).",
    ),
    "beta-misapplied": Fault(
        "Beta does not scale the difference of the log-ratios.", "Multiply by beta inside the sigmoid."
    ),
    "margin-sign": Fault(
        "The margin has the wrong sign, so training favours the rejected answers.",
        "Use -F.logsigmoid(r_chosen - r_rejected).mean().",
    ),
    "loss-overflow": Fault(
        "log(sigmoid(x)) or log(1 + exp(x)) is computed in two steps, and overflows at a large margin.",
        "Use F.logsigmoid or F.softplus.",
    ),
    "frozen-head": Fault(
        "The head is frozen while other parameters train. Adding adapters freezes everything else, "
        "the head too.",
        "Set task_type or modules_to_save in the PEFT config, or call head.requires_grad_(True) afterwards.",
    ),
    "frozen-adapters": Fault(
        "The adapters are frozen or disabled in a model that is set up for training.",
        "Freeze the base before adding adapters, not after, and enable the adapter.",
    ),
    "adapters-without-gradient": Fault(
        "No gradient reaches the adapters: the backbone runs under no_grad or is detached, the "
        "adapted layer is bypassed or merged, both factors start at zero, or reentrant checkpointing "
        "has only frozen inputs.",
        "Remove detach() and no_grad, start one factor at random, and checkpoint with use_reentrant=False.",
    ),
    "gradient-cut": Fault(
        "The graph is cut on the way to the loss, by detach(), no_grad, .data or a trip through NumPy.",
        "Remove the cut. If those parameters are meant to stay fixed, say so with requires_grad_(False).",
    ),
    "gradient-not-finite": Fault(
        "The backward pass meets a division by zero, the root of zero, or a NaN in a branch of torch.where.",
        "Mask the inputs of such operations and not only their results. In float16, scale the loss.",
    ),
    "unregistered-layer": Fault(
        "A layer is kept in a plain list or dict, or made in forward, so it is neither trained nor saved.",
        "Create it in __init__, as an attribute or in an nn.ModuleList.",
    ),
    "not-in-optimizer": Fault(
        "The optimizer was built from some of the parameters, or before a head, an adapter, a larger "
        "embedding or a loss with weights was added.",
        "Build the optimizer last, from every parameter that requires a gradient.",
    ),
    "frozen-weights-change": Fault(
        "A frozen parameter shares memory with a trainable one, or the forward pass writes to it.",
        "Clone it, or keep what must change in a buffer.",
    ),
    "missing-weights": Fault(
        "These weights are missing from the checkpoint, so each load silently draws them at random.",
        "Save the whole fine-tuned model, and load it with the class and layer names that saved it. "
        "If the head is meant to be new, pass --fresh.",
    ),
    "adapter-without-head": Fault(
        "The adapter is saved without its head, so loading it gives a random or untrained head.",
        "Set task_type in the PEFT config, list every new or trained layer in modules_to_save, and "
        "save again.",
    ),
    "head-not-restored": Fault(
        "The loader restores the trained head, and later code replaces it with a random one.",
        "Load with PeftModel.from_pretrained last, and do not initialise the head again.",
    ),
    "changed-by-saving": Fault(
        "Part of the model is not in what it saves: weights left out or rounded, a tensor that is neither a "
        "parameter nor a persistent buffer, or a setting that is not in its config.",
        "Register all state, save it in the model's dtype, and record settings in the config.",
    ),
    "merge-changes-output": Fault(
        "Merging does not add what the adapter computes: alpha / r is left out, the product is transposed or "
        "added twice, or the weight is shared with another layer.",
        "Add (alpha / r) * B @ A to a copy of the weight, once, and stop applying the adapter.",
    ),
    "bad-start": Fault(
        "The head is confidently wrong. A fresh one is initialised too large for its hidden states, or has a "
        "lopsided bias; a trained one has its classes in another order than the data.",
        "Start the head with small weights and a zero bias, or make id2label agree with the data.",
    ),
    "not-fresh": Fault(
        "A head that was said to be fresh already knows the labels: old weights were loaded into it.",
        "Initialise the head again, or leave out --fresh.",
    ),
    "prefers-rejected": Fault(
        "The reward's sign is flipped, or chosen and rejected were swapped in training or in this data.",
        "Train with -F.logsigmoid(r_chosen - r_rejected), and check the order of the columns.",
    ),
    "no-preference": Fault(
        "The head is untrained or was not loaded, or it reads a position that the answers do not reach.",
        "Fix any other finding first, and check that inputs have the format that the model was trained on.",
    ),
}
