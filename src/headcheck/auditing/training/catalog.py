"""The checks of a training run, and each fault's likely cause and usual fix. Importing this is instant."""

from headcheck.auditing.faults import Fault

CHECKS = {
    "labels": "end-of-text is learned, masked tokens and padding are not, and no row is empty",
    "raw-data": "the raw text reaches the model once, with the labels that the settings ask for",
    "objective": "a step's loss equals its formula in NumPy",
    "packing": "a packed row equals its documents alone",
    "company": "neither padding nor truncation of other rows changes a row's step",
    "accumulation": "an accumulated step equals the big batch's, in scale and weighting",
    "last-window": "so does the step of an epoch's short last window",
    "ranks": "two CPU processes equal one",
    "checkpointing": "gradient checkpointing changes no gradient",
    "optimizer": "every weight that gets a gradient is in the optimizer",
    "resume": "a resumed run equals the uninterrupted one",
    "seed": "the seed decides the run",
    "shuffling": "the order of the rows follows the seed and the epoch",
    "round-trip": "saving and loading changes no output",
    "merge": "merging the adapters changes no output",
    "rescale": "rescaling an adapter by 1, or there and back, changes no output",
    "combine": "an adapter combined with weight 1 and nothing else is itself",
}

_UPGRADE = "If the code is a library's, try its newest release."
_ONE_DENOMINATOR = (
    "Sum the loss over the items of each batch and divide by the items of the whole step: give Trainer a "
    "compute_loss_func that divides by num_items_in_batch."
)
_TERM_SCALE = Fault(
    "One term of the loss is divided by the items of the whole step and another is not, so that one counts "
    "once for each batch. It is usually the load-balancing loss of a mixture of experts.",
    "Divide that term's coefficient, such as router_aux_loss_coef, by the number of batches in a step.",
)
_RESUME = f"Resume from a checkpoint at the end of an epoch, if those agree. {_UPGRADE}"

FAULTS = {
    "accumulation-scale": Fault(
        "The loss is divided by the number of batches never, or twice. Trainer leaves the division to any "
        "model whose forward takes **kwargs, and many heads and custom losses ignore num_items_in_batch.",
        "If the loss is a mean over its batch, set trainer.model_accepts_loss_kwargs = False. In a loop of "
        "your own, divide each loss by the batches in its window.",
    ),
    "accumulation-weighting": Fault(
        "Each batch takes the mean over its own tokens, and the step takes the mean of those means. So a "
        "token in a short batch counts for more than one in a long batch.",
        _ONE_DENOMINATOR,
    ),
    "accumulation-steps": Fault(
        "The loop steps after another number of batches than it was asked to.",
        "Step when (i + 1) % accumulation == 0, and after the last batch.",
    ),
    "accumulation-logged-loss": Fault(
        "The loss is scaled one way for the backward pass, and another for the log.",
        f"Do not compare logged losses across accumulation settings. {_UPGRADE}",
    ),
    "accumulation-coupled-loss": Fault(
        "The loss is not a mean over rows or tokens: it has in-batch negatives, batch statistics, or terms "
        "with different denominators. Or padding changes a row, which the company check shows.",
        "Treat the batch size as part of the objective. For in-batch negatives, use a cached loss.",
    ),
    "accumulation-term-scale": _TERM_SCALE,
    "last-window-scale": Fault(
        "The last window of an epoch has fewer batches, and its loss is divided by the full number.",
        f"Divide by the batches that the window has, or cut the data to whole windows. {_UPGRADE}",
    ),
    "last-window-dropped": Fault(
        "The number of steps is rounded down, so the last batches are dropped or join the next epoch.",
        f"Step after the last batch too, or cut the data to whole windows. {_UPGRADE}",
    ),
    "ranks-scale": Fault(
        "Gradients are averaged over processes, and the loss is also divided or multiplied by their number.",
        "Trainer multiplies it for any model whose forward takes **kwargs. If the loss is a mean over its "
        "batch, set trainer.model_accepts_loss_kwargs = False.",
    ),
    "ranks-weighting": Fault(
        "Each process takes the mean over its own tokens, and the step takes the mean of those means.",
        f"Set average_tokens_across_devices=True. If that is not enough: {_ONE_DENOMINATOR}",
    ),
    "ranks-steps": Fault("The processes do not share the rows evenly.", "Let the trainer shard the data."),
    "ranks-logged-loss": Fault(
        "The loss is scaled one way for the backward pass, and another for the log.",
        f"Do not compare logged losses across numbers of processes. {_UPGRADE}",
    ),
    "ranks-term-scale": _TERM_SCALE,
    "ranks-not-synchronised": Fault(
        "The loss calls the bare model and not its distributed wrapper, so gradients are never averaged.",
        "In compute_loss, call the `model` argument and not self.model.",
    ),
    "checkpointing-changes-gradient": Fault(
        "Reentrant checkpointing gives no gradient to a layer whose inputs need none, as after frozen "
        "embeddings. Or a layer computes something else the second time.",
        'Pass gradient_checkpointing_kwargs={"use_reentrant": False}.',
    ),
    "nothing-trains": Fault(
        "Every weight is frozen. PeftModel.from_pretrained freezes the adapter that it loads.",
        "Pass is_trainable=True, or call requires_grad_() on what should train.",
    ),
    "gradient-not-cleared": Fault(
        "Each step adds to the gradient of the one before.", "Call optimizer.zero_grad() after each step."
    ),
    "resume-steps": Fault("A resumed run counts the steps that are left in its epoch wrongly.", _RESUME),
    "resume-data": Fault(
        "A resumed run skips the wrong batches or shuffles for the wrong epoch, or the collator or data set "
        "draws from a generator that the checkpoint does not restore.",
        _RESUME,
    ),
    "resume-windows": Fault(
        "A resumed run counts batches from the checkpoint, not the epoch's start.", _RESUME
    ),
    "resume-randomness": Fault(
        "The generators are restored before or after something else draws from them, so dropout or sampling "
        "differs. The run is as good as the other, but is not the same.",
        _RESUME,
    ),
    "resume-weights": Fault(
        "These weights are not in the checkpoint, or are saved under other names than resuming looks for. So "
        "they go back to where they were before training.",
        "Build the model with from_pretrained(checkpoint) before resuming. Keep every trainable weight "
        "inside the model, and for PEFT in modules_to_save.",
    ),
    "resume-state": Fault(
        "The checkpoint lacks something that training changes, such as the state of the optimizer or "
        "scheduler, a reference model or a count in the trainer. Or the epoch's last window is mishandled.",
        _RESUME,
    ),
    "setup-not-seeded": Fault(
        "A new head, an adapter or a split of the data is drawn before anything is seeded. Trainer seeds "
        "only when it is built.",
        "Call transformers.set_seed(seed), or seed torch, NumPy and random, first of all.",
    ),
    "trainer-draws-before-seeding": Fault(
        "The trainer makes a head or an adapter before it applies its seed.",
        "Call transformers.set_seed(seed) before building the trainer.",
    ),
    "seed-ignored": Fault(
        "The sampler takes its seed from somewhere else.", f"Vary `seed`, and leave data_seed out. {_UPGRADE}"
    ),
    "same-order-each-epoch": Fault(
        "The sampler is seeded anew in each epoch, and is not told which.",
        f"Call set_epoch on the sampler, or keep one generator for the run. {_UPGRADE}",
    ),
    "documents-attend-across": Fault(
        "Only the position ids mark the documents, and the model ignores them: because it is also given a "
        "mask of ones or a cache, or because its architecture or attention does not support packing.",
        "Pass no attention_mask and set use_cache=False. If that is not enough, do not pack.",
    ),
    "packed-without-boundaries": Fault(
        "Documents are joined with no position ids that start again, so each attends to those before it.",
        'Pack with packing_strategy="bfd", keep the seq_lengths column, or do not pack.',
    ),
    "label-across-documents": Fault(
        "The first token of a packed document has a label, so the end of another is trained to predict it.",
        "Set the labels to -100 wherever the position id is 0.",
    ),
    "padding-changes-step": Fault(
        "The attention mask does not reach the model, or padding on the left shifts absolute positions.",
        "Pass attention_mask to every call of the model, and pad on the right.",
    ),
    "padding-scored": Fault(
        "Padded positions count in the loss. With padding on the left, the last pad is also trained to "
        "predict the first token.",
        "Pad labels with -100, and pad on the right.",
    ),
    "truncated-by-company": Fault(
        "The batch is cut after it is padded, so short rows lose tokens to make room for padding.",
        f"Truncate each row before padding, or raise max_length above the longest row. {_UPGRADE}",
    ),
    "padding-labelled": Fault(
        "The labels are a copy of the padded ids, or are padded with the pad id.",
        "Set the labels to -100 wherever the attention mask is 0.",
    ),
    "empty-row": Fault(
        "Truncation leaves only the prompt, or the mask or template that marks the answer matches nothing.",
        "Raise max_length or drop those rows, and check the marker of the answer on the tokenized text.",
    ),
    "end-of-text-unlabelled": Fault(
        "The collator masks by id, and end-of-text is also the pad; or the template leaves it out of the "
        "answer. The model never learns to stop.",
        "Give the tokenizer a pad token of its own, or mask by the attention mask, as DataCollatorForSeq2Seq "
        "does with a labels column. In a chat template, put the token inside the generation block.",
    ),
    "end-of-text-missing": Fault(
        "The trainer tokenizes the text and adds no end-of-text token, so the model never learns to stop.",
        "Append tokenizer.eos_token to each text.",
    ),
    "no-end-of-text": Fault(
        "The tokenizer adds no end-of-text token, and the data has none.",
        "Append tokenizer.eos_token to each text, unless the model is not meant to stop.",
    ),
    "end-of-text-doubled": Fault(
        "The trainer appends an end-of-text token to a text or chat that already ends with one.",
        f"Give the trainer plain texts that do not end with it. {_UPGRADE}",
    ),
    "start-doubled": Fault(
        "The chat template or the text holds the start token, and the tokenizer adds another.",
        "Tokenize with add_special_tokens=False, or take the token out of the text.",
    ),
    "prompt-labelled": Fault(
        "The mask of the prompt or the user's turns is lost: by packing, by removing unused columns, or by "
        "a collator that makes its labels from the ids.",
        f"Turn packing off, or use a collator that keeps labels, such as DataCollatorForSeq2Seq. {_UPGRADE}",
    ),
    "answer-unlabelled": Fault(
        "The mask of the answer is shifted or too short, or a token of it shares the pad's id.",
        f"Tokenize the rows yourself and give their labels. {_UPGRADE}",
    ),
    "text-lost": Fault(
        "Preparing or packing the data drops rows, or cuts or changes them.",
        f"Turn packing off, or tokenize the rows yourself. {_UPGRADE}",
    ),
    "too-long": Fault("The trainer does not apply max_length.", f"Truncate the rows yourself. {_UPGRADE}"),
    "loss-differs": Fault(
        "The loss has another denominator or other targets than its formula, or DPO's reference scores come "
        "from other rows or another model.",
        f"Give Trainer a compute_loss_func, or turn precompute_ref_log_probs off. {_UPGRADE}",
    ),
    "labels-shifted-twice": Fault(
        "The labels, or the decoder's inputs, are shifted before a loss that shifts them again.",
        f"Give a causal model labels that equal its input ids. {_UPGRADE}",
    ),
    "adapter-changed-by-saving": Fault(
        "A weight that trains is not saved, or is saved under a name or with settings that loading misreads.",
        f"Name the head in modules_to_save and not in target_modules, or save the merged model. {_UPGRADE}",
    ),
    "unmerge-changes-output": Fault(
        "Unmerging does not undo all that merging did.", f"Merge a copy, and keep the original. {_UPGRADE}"
    ),
    "rescale-changes-output": Fault(
        "The scale is computed anew as alpha / r, without rsLoRA's square root or a layer's own alpha.",
        f"Multiply layer.scaling yourself, and restore it. {_UPGRADE}",
    ),
    "disabling-changes-output": Fault(
        "Switching the adapter off changes state that switching it on does not restore.",
        f"Use a copy of the base model in place of disable_adapter(). {_UPGRADE}",
    ),
    "combining-changes-output": Fault(
        "The combined adapter gets another scale than its parts had, as with rsLoRA or alpha_pattern.",
        f"Merge each adapter into the base in turn. {_UPGRADE}",
    ),
}
