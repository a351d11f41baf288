"""A function from its shapes line: no alarm on right ones, the ways in, and what is left as it was."""

import copy
import random
import re
import textwrap
from pathlib import Path

import functions
import numpy as np
import pytest
import safetensors.torch
import torch
from functions import FAULTY, POOL, RIGHT, ROWS, SEQUENCE, attend, mean
from torch import nn

import headcheck
from headcheck.api import UsageError
from headcheck.api.checks import Function
from headcheck.auditing import catalog, check
from headcheck.cli import main

pytest_plugins = ["pytester"]


def status(report, name):
    return next(entry["status"] for entry in report.checks if entry["check"] == name)


@pytest.fixture
def own_checks(monkeypatch):
    """Checks that a test declares are gone after it."""
    check.checks_of(Function)
    monkeypatch.setattr(check, "CHECKS", list(check.CHECKS))
    known = dict(catalog.DECLARED)
    yield
    catalog.DECLARED.clear()
    catalog.DECLARED.update(known)


@pytest.mark.parametrize("seeds", [[0], pytest.param(range(1, 20), marks=pytest.mark.full)])
@pytest.mark.parametrize("name", RIGHT)
def test_a_right_function_passes(name, seeds):
    function, line, options = RIGHT[name]
    for seed in seeds:
        assert (report := headcheck.audit(function, shapes=line, seed=seed, **options)), str(report)


@pytest.mark.full
@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_found_on_every_seed(name):
    one = FAULTY[name]
    for seed in range(20):
        report = headcheck.audit(one.function, shapes=one.line, seed=seed, only=one.check, **one.options)
        assert status(report, one.check) == "failed"


def test_the_code_to_paste_is_small_and_fails_until_the_fault_is_fixed(audit):
    [finding] = audit(functions.attend_by_product, shapes=SEQUENCE, examples=16).findings
    assert finding["counterexample"]["mask"] == [[1, 0]]
    with pytest.raises(AssertionError, match="not close"):
        exec(finding["code"], {"torch": torch, "attend_by_product": functions.attend_by_product})
    exec(finding["code"], {"torch": torch, "attend_by_product": attend})


def test_an_input_that_is_wrong_in_float16_is_shrunk(audit):
    report = audit(lambda x: x / (x.square().sum(1, True) + 1).sqrt(), shapes=ROWS, only="half-precision")
    [finding] = report.findings
    assert "finite and wrong" in finding["message"] and len(finding["counterexample"]["x"]) <= 2


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (lambda x, mask: 2 * attend(x, mask), "2 times the oracle's"),
        (lambda x, mask: attend(x, mask) - 0.5, "the oracle's plus -0.5"),
        (lambda x, mask: attend(x, mask | True), "Without padding they agree"),
        (lambda x, mask: attend(x, mask) + (x.shape[1] > 32), "T = 35"),
    ],
)
def test_a_difference_from_the_oracle_is_described(function, said, audit):
    [finding] = audit(function, shapes=SEQUENCE, oracle=functions.numpy_attend, only="oracle").findings
    assert said in finding["message"]


def test_a_check_that_does_not_apply_is_no_pass(audit):
    report = audit(torch.tanh, shapes="float[N D] -> [N D]")
    assert {status(report, name) for name in ("padding", "batch-company", "causality", "oracle")} == {
        "skipped"
    }
    assert not audit(torch.tanh, shapes=ROWS, only="padding")
    assert not audit(torch.tanh, shapes=ROWS, require="oracle")


def test_a_design_is_stated_as_its_message_says(audit):
    def reversing(x):
        return 2 * x.detach() - x

    assert "waive={'wrong-gradient'" in audit(reversing, shapes=ROWS).findings[0]["fix"]
    report = audit(reversing, shapes=ROWS, waive={"wrong-gradient": "It reverses the gradient."})
    assert report and report.waived[0]["reason"] == "It reverses the gradient."


def test_a_weight_that_counts_and_gets_no_gradient_warns(audit):
    layer = nn.Linear(4, 4)
    report = audit(lambda x: x @ layer.weight + layer.bias.detach(), shapes="float[B 4] -> [B 4]")
    assert report and [entry["fault"] for entry in report.warnings] == ["gradient-cut"]


def test_a_gradient_that_is_always_zero_fails_where_there_is_a_graph(audit):
    report = audit(lambda x: (4 * x).round() / 4, shapes="float[B 4] -> [B 4]")
    assert [entry["fault"] for entry in report.findings] == ["gradient-cut"]
    assert audit(lambda x: (4 * x).round() / 4, shapes="float[B 4].detach() -> [B 4]")
    assert audit(lambda x: (x > 0).float(), shapes="float[B 4] -> [B 4]")
    assert audit(lambda x: (x - 5).relu(), shapes="float[B 4] -> [B 4]")


def test_a_layer_that_cuts_its_input_off_warns_unless_the_line_says_so(audit):
    layer = nn.Linear(4, 4)
    report = audit(lambda x: layer(x.detach()), shapes="float[B 4] -> [B 4]", only="gradients")
    assert report and "no layer below" in report.warnings[0]["message"]
    assert not audit(layer, shapes="float[B 4].detach() -> [B 4]", only="gradients").warnings


def test_the_module_and_the_generators_are_left_as_they_were(audit):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.calls = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.Conv1d(4, 4, 1)), []

        def forward(self, x, mask):
            self.calls.append(x.dtype)
            return self.layers(x.mT).mT

    module = Counting()
    module.layers[2].weight.grad = grad = torch.ones(4, 4, 1)
    before = (
        copy.deepcopy(module.state_dict()),
        torch.get_rng_state(),
        np.random.get_state()[1],
        random.getstate(),
    )
    audit(module, shapes=SEQUENCE)
    after = module.state_dict(), torch.get_rng_state(), np.random.get_state()[1], random.getstate()
    torch.testing.assert_close(after[:3], before[:3], rtol=0, atol=0)
    assert after[3] == before[3] and module.calls == [] and module.layers[2].weight.grad is grad
    assert all(part.training for part in module.modules())


def test_an_oracle_that_tries_every_path_is_not_given_long_axes(audit):
    def enumerating(x):
        return np.array([sum(1 for _ in range(3 ** x.shape[1]))]) * 0 + x

    report = audit(lambda x: x + 0, shapes="float[B T] -> [B T]", oracle=enumerating, only="oracle")
    assert report and "takes too long" in report.unchecked[-1]


@pytest.mark.parametrize(
    ("line", "marked", "said"),
    [
        ("flaot[B T], mask[B T] -> [B]", "flaot", "expected a kind"),
        ("float[B T 4], mask[B T] -> [B K]", "K]", "no argument has the size K"),
        ("float[B T 4], mask[B T]", "", "say what it returns"),
        ("float[B T 4], ids[B T] -> [B]", " ->", "need a bound"),
        ("float[B T 4]<3 -> [B]", "<3", "takes no bound"),
        ("float[B T 0] -> [B]", "0]", "a size is from 1"),
        ("float[B ... 4] -> [B]", "...", "an axis is a letter"),
        ("float[B T 4] mask[B T] -> [B]", "float", "cannot be read"),
        ("float[B T 4], msk -> [B]", "msk", "no tensor or size"),
        ("float[B T 4] -> B", "B", "an output is like"),
        ("float[B T 4 -> [B]", "float", "expected a kind"),
    ],
)
def test_a_bad_line_gets_an_error_that_points_into_it(line, marked, said):
    with pytest.raises(UsageError, match=said) as caught:
        headcheck.audit(mean, shapes=line)
    shown, caret = str(caught.value).splitlines()[-2:]
    assert shown.strip() == line and shown[caret.index("^") :].startswith(marked)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"shapes": "float[B T 4] -> [B 4]"}, "raises on every input"),
        ({"shapes": POOL.replace("->", "-> pooled=")}, "the outputs are not those of the line"),
        ({"shapes": POOL.replace("4]", "99999 99999]")}, "too large"),
        ({"shapes": (2, 3)}, "must be a line"),
        ({"model": nn.LazyLinear(3), "shapes": ROWS}, "call it once first"),
        ({"shapes": POOL, "causal": "S"}, "no axis of the line"),
        ({"shapes": POOL, "oracle": lambda x: x}, "cannot be called as the function is"),
        ({"shapes": POOL, "oracle": lambda x, mask: x}, "the oracle"),
        ({"shapes": POOL, "waive": {"paddin": "r"}}, "did you mean padding"),
    ],
)
def test_what_cannot_be_checked_is_refused(options, said):
    with pytest.raises(UsageError, match=said):
        headcheck.audit(**{"model": mean} | options)


def test_annotations_stand_in_for_the_line_and_only_the_rest_is_asked(audit):
    from jaxtyping import Bool, Float

    def pooled(
        x: Float[torch.Tensor, "batch seq d"],  # noqa: F722
        hidden: Bool[torch.Tensor, "batch seq"] | None = None,  # noqa: F722
        scale: float = 1.0,
    ) -> Float[torch.Tensor, "batch d"]:  # noqa: F722
        return scale * mean(x, ~hidden) @ torch.eye(4).to(x)

    def centred(x: Float[torch.Tensor, "*batch d"]) -> Float[torch.Tensor, "*batch d"]:  # noqa: F722
        return x - x.mean(0)

    def split(x: Float[torch.Tensor, "batch d"], d: int) -> Float[torch.Tensor, "batch d 1"]:  # noqa: F722
        return x.reshape(-1, d, 1)

    assert audit(split, only="arguments") and audit(split, shapes="d=6", only="arguments")
    with pytest.raises(UsageError, match=r"shapes: hidden=mask, pads"):
        audit(pooled)
    assert status(audit(pooled, shapes="hidden=pads, d=4, scale=2.0"), "padding") == "passed"
    assert audit(centred).findings[0]["fault"] == "rows-interact"
    assert audit(centred, shapes="batch=N")


def test_the_command_takes_a_line_an_oracle_and_the_files_own_check(own_checks, capsys):
    source = """
    import numpy as np
    from headcheck.api.checks import Fault, Finding, Relation, check
    def scaled(x): return 2 * x.cumsum(1)
    def oracle(x): return 2 * np.cumsum(x, 1)
    ODD = Fault("not-even", "A sign gets through.", "Take the absolute value.")
    @check("even", on=scaled, faults=[ODD])
    def even(s):
        relation = Relation([], [("model(-x)", "model(x)")])
        if found := s.find(lambda draw: s.compare(draw, relation)):
            return Finding(ODD, "Negating the input changes the result.", found)
    """
    Path("mine.py").write_text(textwrap.dedent(source))
    command = ["audit", "mine.py:scaled", "--shapes", "float[B T] -> [B T]", "--causal", "T"]
    assert main([*command, "--oracle", "mine.py:oracle", "--only", "oracle,causality"]) == 0
    assert main([*command, "--only", "even"]) == 1
    assert "assert_close(scaled(-x), scaled(x)" in capsys.readouterr().out
    assert "even" not in [entry["check"] for entry in headcheck.audit(torch.tanh, shapes=ROWS).checks]


ITEMS = f"""
import sys
sys.path.insert(0, {str(Path(__file__).parent)!r})
from functions import *
from headcheck import tests
"""


def outcomes(pytester, source, *flags):
    pytester.makepyfile(test_mine=ITEMS + source)
    run = pytester.inline_run("-p", "no:benchmark", "-W", "error", *flags)
    return {r.head_line: r for r in run.getreports("pytest_runtest_logreport") if r.when == "call"}


def test_each_check_is_one_item(pytester):
    source = "test_f = tests(attend_by_product, SEQUENCE, oracle=numpy_attend, waive={'oracle': 'Known.'})\n"
    source += "test_g = tests(lambda x: x.std(1), 'float[B D] -> [B]', only='finite')"
    found = outcomes(pytester, source)
    by_item = {name: report.outcome for name, report in found.items()}
    assert len(found) == len(check.checks_of(Function)) + 3
    assert by_item["test_f[outputs]"] == by_item["test_g[finite]"] == "passed"
    assert by_item["test_f[causality]"] == by_item["test_f[oracle]"] == "skipped"
    assert by_item["test_f[padding]"] == by_item["test_f[padding-values]"] == "failed"
    assert "unpadded = attend_by_product(x[:, :1], mask[:, :1])" in found["test_f[padding]"].longreprtext


def test_the_guides_examples_pass(pytester, own_checks):
    guide = (Path(__file__).parents[2] / "docs/guides/functions.md").read_text("utf-8")
    blocks = re.findall(r"```python\n(.*?)```", guide.partition("## Your reference")[0], re.DOTALL)
    found = outcomes(pytester, "\n".join(blocks))
    assert found["test_attend_is_odd[odd]"].passed and found["test_attend[padding]"].passed
    assert not any(report.failed for report in found.values())


def test_a_recorded_reference_is_an_oracle(pytester):
    def item(function, *flags, line="SEQUENCE"):
        source = f"test_f = tests({function}, {line}, oracle='f.safetensors', only='oracle')"
        return outcomes(pytester, source, *flags)["test_f"]

    assert "--headcheck-record" in item("attend").longreprtext
    assert item("attend", "--headcheck-record").passed
    assert item("lambda x, mask: attend(x, mask, -1e9)").passed
    wrong = item("lambda x, mask: 2 * attend(x, mask)").longreprtext
    assert "With B = 1, T = 1" in wrong and "2 times the oracle's" in wrong
    assert "record them again" in item("attend", line="SEQUENCE.replace('4', '6')").longreprtext

    weights = safetensors.torch.save({"weight": torch.ones(2)})
    Path("f.safetensors").write_bytes(weights)
    assert "is no recording" in item("attend", "--headcheck-record").longreprtext
    assert Path("f.safetensors").read_bytes() == weights


def test_a_line_is_one_property_so_that_zeros_earn_no_points(pytester):
    reference = "def scaled(x):\n    return 2 * x\n\ndef flipped(x):\n    return -1 * x\n"
    reference += "def centred(x):\n    return x - x.mean(1, keepdim=True)\n"
    oracles = {
        "scaled": "'scaled.safetensors'",
        "flipped": "lambda x: -x",
        "centred": "lambda x: x - x.mean(1, keepdims=True)",
    }
    line = "test_{0} = headcheck.tests(rows.{0}, 'float[B D] -> [B D]', oracle={1})\n"
    suite = "import headcheck, rows\n" + "".join(line.format(*pair) for pair in oracles.items())
    student = reference.replace("2 *", "0 *").replace("-1 *", "0 *")
    pytester.makepyfile(rows=reference, test_rows=suite, student=student)
    Path("assignment.toml").write_text('module = "rows"\nreference = "rows.py"\nproperties = "test_rows.py"')
    pytester.inline_run("-p", "no:benchmark", "--headcheck-record", "-k", "scaled").assertoutcome(passed=1)
    report = headcheck.api.verify("student.py", assignment="assignment.toml")
    found = {each["name"]: each["status"] for each in report.properties}
    assert found == {"test_scaled": "failed", "test_flipped": "failed", "test_centred": "passed"}
    assert report.score == 1 / 3
    assert "result = scaled(x)" in str(report) and "expected: 0.26" in str(report)
    assert "result = flipped(x)" in str(report)


def test_the_script_of_a_random_function_fails_whatever_it_draws(audit, reproduces):
    def noisy(x):
        return nn.functional.dropout(x, 0.1)

    (finding,) = audit(noisy, shapes=ROWS, only="determinism").findings
    for seed in range(30):
        torch.manual_seed(seed)
        assert reproduces(finding, noisy)
