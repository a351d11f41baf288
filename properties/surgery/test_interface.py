"""What the module exports."""

import surgery
from headcheck.properties.case import Case

PARAMETERS = {
    "new_head": "d_model n_classes rng",
    "last_token": "h attn_mask",
    "GPTClassifier": "backbone n_classes rng",
    "GPTClassifier.forward": "self ids attn_mask",
    "receptive_field": "backbone ids",
    "freeze": "model regime n_blocks stage",
    "audit": "model",
    "moment_bytes": "optimizer",
    "step_zero": "logits labels tolerance",
    "response_mask": "ids prompt_lengths attn_mask",
    "instruction_loss": "logits ids prompt_lengths attn_mask",
}


def test_surgery_functions_take_the_contract_keywords() -> None:
    """Each argument may be passed by its name in the contract."""
    for name, parameters in PARAMETERS.items():
        with Case(surgery, keywords=dict.fromkeys(parameters.split())) as case:
            case.run("import inspect", f"inspect.signature(surgery.{name}).bind(**keywords)")
