"""Sixty public functions and modules, each with the line that a user would write for it."""

import entmax
import kornia
import monai
import torch
import torch.nn.functional as F
import torchcrf
import torchmetrics.functional as metrics
import transformers
import x_transformers
from pytorch_metric_learning import distances, losses
from sentence_transformers import util
from sentence_transformers.sentence_transformer.modules import Pooling
from torch import nn
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.models.llama import modeling_llama as llama
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func
from trl.experimental.gkd import GKDTrainer
from trl.trainer import utils as trl

torch.manual_seed(0)
SMALL = {
    "vocab_size": 50,
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}
TEXT = "input_ids=ids[B T]<50, attention_mask=mask[B T].long()"
FEATURES = (
    "{'token_embeddings': float[B T 8], 'attention_mask': mask[B T].long()} -> sentence_embedding=[B 8]"
)
SEQUENCE, MASKED = "float[B T 8] -> [B T 8]", "float[B T 8], mask=mask[B T] -> [B T 8]"
EMBEDDED, PAIRWISE = "float[N 8], ids[N]<3 -> []", "float[B D], float[M D] -> [B M]"
SEGMENTED = "float[B C H W], ids[B 1 H W]<C -> []"
CAUSAL = {"causal": "T"}


def t5():
    config = transformers.T5Config(vocab_size=50, d_model=8, d_kv=4, d_ff=16, num_layers=1, num_heads=2)
    return transformers.T5EncoderModel(config)


FAULTY = {"torchmetrics pairwise_euclidean_distance", "pytorch-metric-learning NTXentLoss"}  # see confirm.py
# By name: the function, its line, and any options.
PUBLIC = {
    "torch MultiheadAttention": (
        nn.MultiheadAttention(8, 2, batch_first=True),
        "float[B T 8] as x, x, x, key_padding_mask=pads[B T] -> [B T 8], [B T T]",
    ),
    "torch TransformerEncoderLayer": (
        nn.TransformerEncoderLayer(8, 2, 16),
        "float[T B 8], src_key_padding_mask=pads[B T] -> [T B 8]",
    ),
    "torch TransformerDecoderLayer": (
        nn.TransformerDecoderLayer(8, 2, 16, batch_first=True),
        "float[B T 8], float[B S 8], tgt_mask=torch.ones(T, T).triu(1).bool(), "
        "tgt_key_padding_mask=pads[B T], memory_key_padding_mask=pads[B S] -> [B T 8]",
        CAUSAL,
    ),
    "torch scaled_dot_product_attention": (
        F.scaled_dot_product_attention,
        "float[B H Q D], float[B H T D], float[B H T E], attn_mask=mask[B 1 1 T] -> [B H Q E]",
    ),
    "torch LSTM": (nn.LSTM(8, 4, batch_first=True), "float[B T 8] -> [B T 4], ([1 B 4], [1 B 4])", CAUSAL),
    "torch cross_entropy": (F.cross_entropy, "float[B C T], labels[B T]<C, label_smoothing=0.1 -> []"),
    "torch ctc_loss": (
        F.ctc_loss,
        "float[T B 5].log_softmax(-1), ids[B S]<4 + 1, lengths[B]<T, lengths[B]<S, zero_infinity=True -> []",
    ),
    "torch cosine_similarity": (F.cosine_similarity, "float[B D], float[B D] -> [B]"),
    "transformers BertModel": (
        transformers.BertModel(transformers.BertConfig(**SMALL)),
        f"{TEXT} -> last_hidden_state=[B T 8], pooler_output=[B 8]",
    ),
    "transformers LlamaForCausalLM": (
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)),
        f"{TEXT}, labels=labels[B T]<50 -> loss=[], logits=[B T 50]",
        CAUSAL,
    ),
    "transformers T5EncoderModel": (t5(), f"{TEXT} -> last_hidden_state=[B T 8]", {"padding_side": "both"}),
    "transformers LlamaRMSNorm": (llama.LlamaRMSNorm(8), SEQUENCE),
    "transformers apply_rotary_pos_emb": (
        llama.apply_rotary_pos_emb,
        "float[B H T 2*D], float[B H T 2*D], float[B T 2*D], float[B T 2*D] -> [B H T 2*D], [B H T 2*D]",
    ),
    "transformers ForCausalLMLoss": (ForCausalLMLoss, "float[B T C], labels[B T]<C, vocab_size=C -> []"),
    "transformers load_balancing_loss_func": (
        load_balancing_loss_func,
        "(float[N T 4].flatten(0, 1),), num_experts=4, attention_mask=mask[N T].long() -> []",
    ),
    "transformers TopPLogitsWarper": (transformers.TopPLogitsWarper(0.8), "ids[B T]<C, float[B C] -> [B C]"),
    **{
        f"sentence-transformers Pooling {mode}": (Pooling(8, mode), FEATURES)
        for mode in ("mean", "max", "weightedmean", "lasttoken")
    },
    "sentence-transformers cos_sim": (util.cos_sim, PAIRWISE),
    "sentence-transformers euclidean_sim": (util.euclidean_sim, PAIRWISE),
    "sentence-transformers pairwise_angle_sim": (util.pairwise_angle_sim, "float[B D], float[B D] -> [B]"),
    "trl selective_log_softmax": (trl.selective_log_softmax, "float[B T C], ids[B T]<C -> [B T]"),
    "trl entropy_from_logits": (trl.entropy_from_logits, "float[B T C] -> [B T]"),
    "trl nanstd": (trl.nanstd, "float[N T].masked_fill(pads[N T], nan) -> []"),
    "trl nanmax": (trl.nanmax, "float[N].masked_fill(pads[N], nan) -> []"),
    "trl generalized_jsd_loss": (
        GKDTrainer.generalized_jsd_loss,
        "float[B T C], float[B T C], labels[B T]<C -> []",
    ),
    "kornia focal_loss": (
        kornia.losses.focal_loss,
        "float[B C H W], ids[B H W]<C, 0.25, reduction='mean' -> []",
    ),
    "kornia dice_loss": (kornia.losses.dice_loss, "float[B C H W], ids[B H W]<C -> []"),
    "kornia ssim_loss": (kornia.losses.ssim_loss, "prob[B C H W], prob[B C H W], 3 -> []"),
    "kornia rgb_to_hsv": (kornia.color.rgb_to_hsv, "prob[B 3 H W] -> [B 3 H W]"),
    "kornia axis_angle_to_rotation_matrix": (
        kornia.geometry.axis_angle_to_rotation_matrix,
        "float[B 3] -> [B 3 3]",
    ),
    "kornia sobel": (kornia.filters.sobel, "float[B C H W] -> [B C H W]"),
    "torchmetrics pairwise_euclidean_distance": (metrics.pairwise_euclidean_distance, PAIRWISE),
    "torchmetrics spearman_corrcoef": (metrics.spearman_corrcoef, "float[N], float[N] -> []"),
    "torchmetrics multiclass_accuracy": (
        metrics.classification.multiclass_accuracy,
        "float[B 3 T], labels[B T]<3, num_classes=3, average='micro', ignore_index=-100 -> []",
    ),
    "torchmetrics perplexity": (
        metrics.text.perplexity,
        "float[N T C], labels[N T]<C, ignore_index=-100 -> []",
    ),
    "torchmetrics kl_divergence": (metrics.kl_divergence, "prob[B C], prob[B C] -> []"),
    "torchmetrics scale_invariant_signal_distortion_ratio": (
        metrics.audio.scale_invariant_signal_distortion_ratio,
        "float[B T], float[B T] -> [B]",
    ),
    "x-transformers Attention": (x_transformers.Attention(8, dim_head=4, heads=2), MASKED),
    "x-transformers Encoder": (x_transformers.Encoder(dim=8, depth=1, heads=2), MASKED),
    "x-transformers Decoder": (
        x_transformers.Decoder(dim=8, depth=1, heads=2, rotary_pos_emb=True),
        MASKED,
        CAUSAL,
    ),
    "x-transformers TransformerWrapper": (
        x_transformers.TransformerWrapper(
            num_tokens=50, max_seq_len=32, attn_layers=x_transformers.Decoder(dim=8, depth=1, heads=2)
        ),
        "ids[B T]<50, mask=mask[B T] -> [B T 50]",
        CAUSAL,
    ),
    "x-transformers FeedForward": (x_transformers.FeedForward(8, glu=True), SEQUENCE),
    "x-transformers RMSNorm": (x_transformers.RMSNorm(8), SEQUENCE),
    "pytorch-metric-learning NTXentLoss": (losses.NTXentLoss(), EMBEDDED),
    "pytorch-metric-learning SupConLoss": (losses.SupConLoss(), EMBEDDED),
    "pytorch-metric-learning TripletMarginLoss": (losses.TripletMarginLoss(), EMBEDDED),
    "pytorch-metric-learning ArcFaceLoss": (losses.ArcFaceLoss(3, 8), "float[B 8], ids[B]<3 -> []"),
    "pytorch-metric-learning LpDistance": (distances.LpDistance(), PAIRWISE),
    "monai DiceLoss": (monai.losses.DiceLoss(softmax=True, to_onehot_y=True), SEGMENTED),
    "monai FocalLoss": (monai.losses.FocalLoss(to_onehot_y=True), SEGMENTED),
    "monai TverskyLoss": (monai.losses.TverskyLoss(softmax=True, to_onehot_y=True), SEGMENTED),
    "monai SABlock": (monai.networks.blocks.SABlock(8, 2), "float[B T 8], attn_mask=mask[B T] -> [B T 8]"),
    "monai ChannelSELayer": (monai.networks.blocks.ChannelSELayer(2, 4), "float[B 4 H W] -> [B 4 H W]"),
    "pytorch-crf CRF": (torchcrf.CRF(3), "float[T B 3], ids[T B]<3, mask[T B] -> []"),
    "pytorch-crf CRF.decode": (
        torchcrf.CRF(3, batch_first=True),
        "model.decode(float[B T 3], mask[B T]) -> [B T]",
    ),
    "entmax sparsemax": (entmax.sparsemax, "float[B C] -> [B C]"),
    "entmax entmax15": (entmax.entmax15, "float[B C] -> [B C]"),
}
