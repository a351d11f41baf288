"""More of the same libraries' functions, in which to look for faults. `confirm.py` shows those that hold."""

import kornia
import monai
import torchmetrics.functional as metrics
from libraries import EMBEDDED, FEATURES, PAIRWISE, SEGMENTED
from pytorch_metric_learning import distances, losses
from sentence_transformers import util
from sentence_transformers.sentence_transformer import modules
from transformers.loss import loss_for_object_detection as detection
from trl.trainer import utils as trl

TOKENS = FEATURES.replace("sentence_embedding=[B 8]", "token_embeddings=[B T 4]")
PAIRS, IMAGES = "float[N], float[N] -> []", "prob[B C H W], prob[B C H W] -> []"
COLOURS, SIGNALS = "prob[B 3 H W] -> [B 3 H W]", "float[B T], float[B T] -> [B]"
CLASSES = "float[B C H W], ids[B H W]<C"
geometry = kornia.geometry


def each(library, line, names, make=lambda found: found):
    return {f"{library.__name__} {name}": (make(getattr(library, name)), line) for name in names.split()}


HUNTED = {
    "sentence-transformers Pooling cls": (modules.Pooling(8, "cls"), FEATURES),
    "sentence-transformers Pooling mean_sqrt_len_tokens": (
        modules.Pooling(8, "mean_sqrt_len_tokens"),
        FEATURES,
    ),
    **{
        f"sentence-transformers Pooling {mode}, on both sides": (
            modules.Pooling(8, mode),
            FEATURES,
            {"padding_side": "both"},
        )
        for mode in ("cls", "max", "weightedmean", "lasttoken")
    },
    "sentence-transformers CNN": (modules.CNN(8, 2, [1, 3]), TOKENS),
    **each(util, PAIRWISE, "dot_score manhattan_sim"),
    **each(
        util,
        "float[B D], float[B D] -> [B]",
        "pairwise_cos_sim pairwise_euclidean_sim pairwise_manhattan_sim",
    ),
    **each(detection, "float[B C], ids[B C]<2.float(), 3 -> []", "dice_loss sigmoid_focal_loss"),
    "trl nanmin": (trl.nanmin, "float[N].masked_fill(pads[N], nan) -> []"),
    **each(
        kornia.color,
        COLOURS,
        "rgb_to_hls rgb_to_lab rgb_to_luv rgb_to_xyz rgb_to_yuv rgb_to_ycbcr rgb_to_linear_rgb "
        "linear_rgb_to_rgb hsv_to_rgb",
    ),
    **each(kornia.losses, f"{CLASSES} -> []", "lovasz_softmax_loss"),
    **each(kornia.losses, f"{CLASSES}, 0.3, 0.7 -> []", "tversky_loss"),
    **each(
        kornia.losses,
        "prob[B C H W], prob[B C H W] -> [B C H W]",
        "charbonnier_loss welsch_loss cauchy_loss geman_mcclure_loss",
    ),
    **each(kornia.losses, IMAGES, "js_div_loss_2d kl_div_loss_2d"),
    **each(kornia.losses, "float[B C H W] -> [B C]", "total_variation"),
    **each(geometry, "float[B 3] -> [B 4]", "axis_angle_to_quaternion"),
    **each(geometry, "float[B 4] -> [B 3]", "quaternion_to_axis_angle quaternion_exp_to_log"),
    **each(geometry, "float[B 4] -> [B 3 3]", "quaternion_to_rotation_matrix"),
    **each(geometry, "float[B 3] -> [B 2]", "convert_points_from_homogeneous"),
    **each(
        metrics,
        PAIRWISE,
        "pairwise_cosine_similarity pairwise_manhattan_distance pairwise_linear_similarity "
        "pairwise_minkowski_distance",
    ),
    **each(
        metrics,
        PAIRS,
        "pearson_corrcoef concordance_corrcoef kendall_rank_corrcoef r2_score explained_variance "
        "log_cosh_error mean_squared_error symmetric_mean_absolute_percentage_error",
    ),
    **each(metrics.audio, SIGNALS, "signal_noise_ratio scale_invariant_signal_noise_ratio"),
    **each(
        losses,
        EMBEDDED,
        "ContrastiveLoss CircleLoss MultiSimilarityLoss LiftedStructureLoss NCALoss NPairsLoss "
        "AngularLoss MarginLoss FastAPLoss SignalToNoiseRatioContrastiveLoss TupletMarginLoss",
        lambda kind: kind(),
    ),
    **each(
        losses,
        "float[B 8], ids[B]<3 -> []",
        "CosFaceLoss SphereFaceLoss NormalizedSoftmaxLoss ProxyNCALoss",
        lambda kind: kind(3, 8),
    ),
    **each(distances, PAIRWISE, "CosineSimilarity SNRDistance", lambda kind: kind()),
    **each(
        monai.losses,
        SEGMENTED,
        "GeneralizedDiceLoss DiceCELoss DiceFocalLoss",
        lambda kind: kind(softmax=True, to_onehot_y=True),
    ),
    **each(
        monai.losses, "float[N D], float[N D] -> []", "ContrastiveLoss BarlowTwinsLoss", lambda kind: kind()
    ),
}
