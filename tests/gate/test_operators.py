"""Each tensor operator on code written unlike our reference, and on code that it must leave alone."""

import ast
import textwrap
from pathlib import Path

import pytest

from headcheck.mutants.operators import OPERATORS, rewrites

HEAD = "import numpy as np\nimport torch\nimport torch.nn.functional as F\n\n"
SIGNATURE = "def forward(self, x: torch.Tensor, a: np.ndarray, mask, model, opt, scale=2.0):\n"


def changed(operator, body):
    source = HEAD + SIGNATURE + textwrap.indent(body, "    ")
    texts = [
        source[:start] + text + source[end:]
        for name, (start, end, text) in rewrites(source)
        if name == operator
    ]
    return {ast.unparse(ast.parse(text).body[-1].body) for text in texts}


CASES = [
    ("axis", "x.sum(dim=1)", ["x.sum(dim=0)"]),
    ("axis", "x.softmax(-1)", ["x.softmax(0)"]),
    ("axis", "np.concatenate([a, a], axis=0)", ["np.concatenate([a, a], axis=1)"]),
    ("axis", "torch.mean(x, 2)", ["torch.mean(x, 1)"]),
    ("axis", "Vector(dim=3)", []),
    ("keepdim", "x.sum(1, keepdim=True)", ["x.sum(1, keepdim=False)"]),
    ("keepdim", "a.sum(axis=(1))", ["a.sum(axis=1, keepdims=True)"]),
    ("keepdim", "x.mean(1,)", ["x.mean(1, keepdim=True)"]),
    ("aggregate", "x.mean(dim=1)", ["x.sum(dim=1)", "x.amax(dim=1)"]),
    ("aggregate", "np.sum(a)", ["np.mean(a)", "np.max(a)"]),
    ("aggregate", "x.max(dim=1).values", ["x.sum(dim=1)", "x.mean(dim=1)"]),
    ("aggregate", "torch.max(x, x)", []),
    ("aggregate", "a - a.max()", []),
    ("transpose", "a @ a.T", ["a @ a"]),
    ("transpose", "y = (x + 1).transpose(0, 1) * 2", ["y = (x + 1) * 2"]),
    ("squeeze", "y = x.unsqueeze(-1)", ["y = x"]),
    ("squeeze", "y = np.squeeze(a)", ["y = a"]),
    ("squeeze", "y = a[:, np.newaxis]", ["y = a"]),
    ("stack-order", "torch.cat([x, -x])", ["torch.cat([-x, x])"]),
    ("mask-dropped", "y = x * mask.unsqueeze(-1)", ["y = x"]),
    ("mask-dropped", "y = x.masked_fill(~mask, -1e9)", ["y = x"]),
    ("mask-dropped", "x.masked_fill_(mask, 0)", ["pass"]),
    ("mask-dropped", "y = np.where(a > 0, a, 0)", ["y = a"]),
    ("mask-inverted", "x.masked_fill(~mask, 0)", ["x.masked_fill(mask, 0)"]),
    ("mask-inverted", "x * mask", ["x * (mask == 0)"]),
    ("mask-withheld", "model(x, attention_mask=mask)", ["model(x, attention_mask=None)"]),
    ("mask-withheld", "model(x, self.mask_token_id)", []),
    (
        "masked-mean",
        "(x * mask.unsqueeze(-1)).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)",
        ["x.mean(1)"],
    ),
    ("position", "x[:, mask.sum(1) - 1]", ["x[:, 0 * (mask.sum(1) - 1) + mask.shape[1] - 1]"]),
    ("position", "x[:, seq_lengths - 1]", ["x[:, 0 * seq_lengths - 1]"]),
    ("precision", "x.double()", ["x.float()"]),
    ("precision", "x.to(torch.float32)", ["x.to(torch.float16)"]),
    ("precision", "a.astype(float)", ["a.astype('float32')"]),
    ("precision", "a.tolist()", ["np.float32(a).tolist()"]),
    ("precision", "mask.float(), x.argmax().tolist()", []),
    ("normalisation", "y = F.normalize(x, dim=-1)", ["y = x"]),
    ("normalisation", "y = a / (np.linalg.norm(a) + 1e-8)", ["y = a"]),
    ("normalisation", "y = self.ln_1(x)", ["y = x"]),
    ("normalisation", "y = torch.norm(x), unicodedata.normalize('NFC', name)", []),
    ("clamp", "y = x.clamp(min=0)", ["y = x"]),
    ("clamp", "y = np.maximum(a, 1e-9)", ["y = a"]),
    ("epsilon", "x / (x.std() + self.eps)", ["x / x.std()"]),
    ("max-subtraction", "(x - x.max(-1, keepdim=True)[0].detach()).exp()", ["x.exp()"]),
    ("max-subtraction", "a -= np.max(a)", ["pass"]),
    ("difference", "x - 2 * x.T - 1", ["1 - (x - 2 * x.T)", "2 * x.T - x - 1"]),
    ("difference", "(x - 1) ** 2, np.abs(a - 1), (x - 1).abs(), len(x) - 1, x.shape[0] - 1", []),
    ("softmax", "F.log_softmax(x, -1)", ["F.softmax(x, -1)"]),
    ("softmax", "x.softmax(-1).argmax(-1)", []),
    ("detach-added", "return self.head(x) * 2", ["return (self.head(x) * 2).detach()"]),
    ("detach-added", "with torch.no_grad():\n    return x * 2", []),
    ("detach-added", "return x.argmax(-1), a * 2", []),
    ("detach-removed", "y = x.detach() * x", ["y = x * x"]),
    ("detach-removed", "y = x.detach().cpu().item()", []),
    ("mode", "model.eval()", ["pass"]),
    ("mode", "model.to('cpu').train()", ["model.to('cpu')"]),
    ("no-grad", "with torch.no_grad():\n    model(x)", ["if True:\n    model(x)"]),
    ("no-grad", "@torch.inference_mode()\ndef f():\n    pass", ["def f():\n    pass"]),
    ("update", "opt.zero_grad(set_to_none=True)", ["pass"]),
    ("requires-grad", "x.requires_grad = False", ["x.requires_grad = True"]),
    ("requires-grad", "x.requires_grad_()", ["x.requires_grad_(False)"]),
    ("default", "x * scale", ["x * 2.0"]),
    ("default", "x * self.scale", ["x * 2.0"]),
    ("loss-reduction", "F.mse_loss(x, x)", ["F.mse_loss(x, x, reduction='sum')"]),
    ("loss-reduction", "torch.nn.NLLLoss(reduction='none')", ["torch.nn.NLLLoss(reduction='mean')"]),
    ("ignore-index", "F.cross_entropy(x, a, ignore_index=pad)", ["F.cross_entropy(x, a, ignore_index=-100)"]),
    ("ignore-index", "F.cross_entropy(x, a, ignore_index=-100)", ["F.cross_entropy(x, a, ignore_index=0)"]),
    (
        "pattern-axes",
        "rearrange(x, 'b n (h d) -> b h n d', h=2)",
        [f"rearrange(x, 'b n (h d) -> {axes}', h=2)" for axes in ("b n h d", "b h d n")],
    ),
    (
        "pattern-axes",
        "torch.einsum('bid, bjd->bij', x, x)",
        [f"torch.einsum('{axes}', x, x)" for axes in ("bid, bjd->bji", "bdi, bjd->bij", "bid, bdj->bij")],
    ),
    ("pattern-axes", "einsum(x, a, 'row col, col -> row')", ["einsum(x, a, 'col row, col -> row')"]),
    ("pattern-axes", "np.einsum('...ij,k', a, a), np.einsum('ii,i->', a, a), reduce(x, 'i j -> 1 ()')", []),
    ("pattern-axes", "p = 'i j -> j i'\nRearrange(p)", ["p = 'i j -> i j'\nRearrange(p)"]),
    ("pattern-axes", "repeat(x, 'a' ' b -> b a'), reduce(model, 'a -> b!'), repeat('ab', 2)", []),
    ("pattern-factors", "rearrange(x, 'b (h d) -> b h d', h=2)", ["rearrange(x, 'b (d h) -> b h d', h=2)"]),
    ("pattern-factors", "repeat(x, 'n -> (n 2)')", ["repeat(x, 'n -> (2 n)')"]),
    ("pattern-factors", "reduce(x, 'b (h w) -> (b 1)', 'sum'), repeat(x, 'b -> b (h w)', h=2, w=3)", []),
    (
        "pattern-reduction",
        "reduce(x, 'b n -> b', reduction='mean')",
        [f"reduce(x, 'b n -> b', reduction='{other}')" for other in ("sum", "max")],
    ),
    ("squeeze", "é = 'é', x.squeeze()", ["é = ('é', x)"]),
]


@pytest.mark.parametrize(("operator", "body", "expected"), CASES)
def test_operator(operator, body, expected):
    assert changed(operator, body) == set(expected)


def test_every_operator_is_shown_to_fire():
    assert {operator for operator, _, expected in CASES if expected} == set(OPERATORS)


@pytest.mark.parametrize("module", ["ipaddress", "fractions", "statistics", "textwrap"])
def test_plain_python_gets_none(module):
    """These are full of masks, differences, means and normalising."""
    path = Path(textwrap.__file__).with_name(f"{module}.py")
    if not path.exists():
        pytest.skip("not installed")
    assert list(rewrites(path.read_text(encoding="utf-8"))) == []


@pytest.mark.full
def test_every_rewrite_of_real_tensor_code_is_valid_python():
    import numpy
    import torch

    files = [
        Path(torch.__file__).parent / "nn/modules" / f"{name}.py" for name in ("transformer", "adaptive")
    ]
    count = 0
    for path in [*files, Path(numpy.__file__).parent / "polynomial/polyutils.py"]:
        source = path.read_text(encoding="utf-8")
        for _, (start, end, text) in rewrites(source):
            ast.parse(source[:start] + text + source[end:])
            count += 1
    assert count > 100
