"""What the module exports."""

import encoder
from headcheck.properties.signatures import check_signatures

SIGNATURES = {
    "EncoderConfig.from_dict": "settings",
    "Encoder": "config",
    "Encoder.forward": "self, ids, attn_mask=None, return_attention=False",
    "MaskedLM": "config",
    "MaskedLM.forward": "self, ids, attn_mask=None, positions=None",
    "Classifier": "config, n_classes=2",
    "Classifier.forward": "self, ids, attn_mask=None, return_attention=False",
    "Classifier.from_pretrained": "source, n_classes=2, config=None",
    "count_parameters": "model",
    "load_encoder": "encoder, state, prefix='encoder.', strict=True",
    "save_mlm": "model, path",
    "load_mlm": "path",
}


def test_encoder_functions_have_the_contract_signatures() -> None:
    """The module exports the contract's names, with its parameters in its order and its defaults."""
    check_signatures(encoder, SIGNATURES)
