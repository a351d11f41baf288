"""What the module exports."""

import surgery
from headcheck.properties.signatures import check_signatures

SIGNATURES = {
    "new_head": "d_model, n_classes, rng=None",
    "last_token": "h, attn_mask=None",
    "GPTClassifier": "backbone, n_classes, rng=None",
    "GPTClassifier.forward": "self, ids, attn_mask=None",
    "receptive_field": "backbone, ids",
    "freeze": "model, regime, n_blocks=1, stage=0",
    "audit": "model",
    "moment_bytes": "optimizer",
    "step_zero": "logits, labels, tolerance=0.1",
    "response_mask": "ids, prompt_lengths, attn_mask=None",
    "instruction_loss": "logits, ids, prompt_lengths, attn_mask=None",
}


def test_surgery_functions_have_the_contract_signatures() -> None:
    """The module exports the contract's names, with its parameters in its order and its defaults."""
    check_signatures(surgery, SIGNATURES)
