"""The model-building lines that several files of properties share."""

# No two sizes are equal, so that none can stand in for another.
VOCAB, N_CTX, D_MODEL, N_HEADS, D_FF = 11, 7, 8, 4, 12


def gpt(n_layers: int = 2) -> str:
    """An expression for a tiny backbone."""
    return f"surgery.GPT(surgery.GPTConfig({VOCAB}, {N_CTX}, {D_MODEL}, {N_HEADS}, {n_layers}, {D_FF}))"


def assembled(backbone: str) -> str:
    """An expression for a model that does not need `GPTClassifier` to be written, or to be right."""
    return f"torch.nn.ModuleDict({{'backbone': {backbone}, 'classifier': torch.nn.Linear({D_MODEL}, 3)}})"


# Padding on the left, in a gap, at either end of a gap, and in one row of several.
NOT_RIGHT_PADDED = [
    [[0, 1, 1, 1], [0, 1, 1, 1]],
    [[1, 0, 1, 1], [1, 1, 1, 1]],
    [[1, 1, 1, 1], [1, 1, 0, 1]],
    [[1, 1, 0, 0], [1, 0, 1, 0]],
]
# For a batch of [2, 4]. Most of these would broadcast.
MISSHAPEN_MASKS = [
    [[1] * 4],
    [[1], [1]],
    [1] * 4,
    [[1] * 3] * 2,
    [[1] * 5] * 2,
    [[1] * 2] * 4,
    [[[1]] * 4] * 2,
]
