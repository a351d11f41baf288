"""A script as it is written, and the checks that watch a loop. `runs.SLIPS` has the planted faults."""

import textwrap
from pathlib import Path

import pytest
import setups
import torch
from runs import LOOP, SLIPS, small_form, with_accuracy

from headcheck.support.errors import UsageError

START = """
import torch
from torch import nn
from torch.nn.functional import cross_entropy
torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(20, 8), nn.Flatten(), nn.Dropout(), nn.Linear(32, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
rows = [(torch.randint(20, (4,)), i % 2) for i in range(20)]
loader = torch.utils.data.DataLoader(rows, 2)
"""
SOUND = {
    "two passes over each batch": """
        for x, y in loader:
            cross_entropy(model(x), y).backward()
            optimizer.zero_grad()
            cross_entropy(model(x), y).backward()
            optimizer.step(); optimizer.zero_grad()
    """,
    "windows counted across epochs": """
        seen = 0
        for epoch in range(3):
            for x, y in loader:
                (cross_entropy(model(x), y) / 4).backward()
                if (seen := seen + 1) % 4 == 0:
                    optimizer.step(); optimizer.zero_grad(set_to_none=False)
    """,
    "gradients divided by hand": """
        for i, (x, y) in enumerate(loader, 1):
            cross_entropy(model(x), y).backward()
            if i % 2 == 0:
                for p in model.parameters():
                    p.grad /= 2
                optimizer.step(); optimizer.zero_grad()
    """,
    "a closure": """
        optimizer = torch.optim.LBFGS(model.eval().parameters(), max_iter=2)
        model[2].p = 0.0
        def closure():
            optimizer.zero_grad()
            (loss := cross_entropy(model(x), y)).backward()
            return loss
        for x, y in loader:
            optimizer.step(closure)
    """,
    "two optimizers": """
        critic = nn.Linear(2, 1)
        other = torch.optim.SGD(critic.parameters(), 0.1)
        for x, y in loader:
            other.zero_grad(); critic(model(x).detach()).mean().backward(); other.step()
            optimizer.zero_grad(); (-critic(model(x)).mean()).backward(); optimizer.step()
    """,
    "steps by hand": """
        del optimizer
        for x, y in loader:
            model.zero_grad(); cross_entropy(model(x), y).backward()
            for p in model.parameters():
                p.data -= 0.1 * p.grad
    """,
    "a limit on length that only the code knows, and a row count like the width": """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.embed, self.wpe, self.out = nn.Embedding(20, 8), nn.Embedding(8, 8), nn.Linear(8, 20)

            def forward(self, ids):
                return self.out((self.embed(ids) + self.wpe(torch.arange(ids.shape[1]))).cumsum(1))

        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for ids in torch.utils.data.DataLoader(torch.randint(1, 20, (24, 8)), 8):
            model(ids[:3]).square().mean().backward()
            optimizer.step(); optimizer.zero_grad()
    """,
    "a teacher": """
        teacher = __import__("copy").deepcopy(model).eval()
        model(rows[0][0][None])
        for x, y in loader:
            nn.functional.mse_loss(model(x), teacher(x)).backward()
            optimizer.step(); optimizer.zero_grad()
    """,
}


def script(text, start=START):
    Path("train.py").write_text(start + textwrap.dedent(text))
    return "train.py"


@pytest.mark.parametrize(
    "args",
    [
        "long scales short-last-window",
        "reference moves-each-epoch counted-in-epochs",
        pytest.param("moves-each-batch counted-in-batches", marks=pytest.mark.full),
    ],
)
def test_a_sound_script_passes_with_its_model_and_writes_nothing(args, audit):
    required = "windows,schedule,metrics,round-trip,causality,padding"
    report = audit(LOOP, args=args, require=required if "reference" in args else f"{required},dropout")
    assert report and not report.warnings, str(report)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("text", SOUND.values(), ids=SOUND)
def test_unusual_loops_that_are_sound(text, audit):
    report = audit(script(text))
    assert report and not report.warnings, str(report)


# One slip of each fault runs by default, but for those that start workers or import the compiler.
QUICK = {*{fault: slip for slip, fault in reversed(SLIPS.items())}.values(), "last-batch"}
QUICK -= {"workers-repeat", "saves-wrapper"}


@pytest.mark.parametrize(
    "slip", [pytest.param(s, marks=() if s in QUICK else pytest.mark.full) for s in SLIPS]
)
def test_a_slip_is_named(slip, audit):
    check, fault = SLIPS[slip]
    report = audit(LOOP, args=slip, only=check)
    assert fault in [entry["fault"] for entry in report.findings + report.warnings], str(report)


@pytest.mark.parametrize("slip", ["clears-each-batch", "off-by-one", "never-clears"])
def test_a_fault_of_the_windows_is_not_also_blamed_on_their_scale(slip, audit):
    report = audit(LOOP, args=slip, only="accumulation,last-window")
    assert not report.findings and SLIPS[slip][1] in report.unchecked[0]


def test_a_reproduction_passes_once_the_script_is_fixed(audit, reproduces):
    [entry] = audit(LOOP, args="stays-in-eval", only="dropout").findings
    assert reproduces(entry) and not reproduces(entry, [LOOP])


def test_a_run_without_end_is_stopped_and_its_own_resume_is_listed(audit):
    report = audit(
        script("""
            resume = False
            while True:
                try:
                    cross_entropy(model(rows[0][0][None]), torch.tensor([1])).backward()
                except Exception:
                    continue
                optimizer.step(); optimizer.zero_grad()
        """)
    )
    assert report.notes == ["The script was watched for 50 updates."]
    assert "resume: the script has a resume of its own, which the audit cannot try" in report.unchecked
    assert "What it does later: it was stopped after 50 updates." in report.unchecked


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("for x, y in loader: cross_entropy(model(x), y).backward()", "weights-not-updated"),
        ("for x, y in loader: model(x); optimizer.step()", "batches-lost"),
        ("for x, y in loader: (0 * model(x).sum()).backward(); optimizer.step()", "weights-not-updated"),
        (
            "for x, y in loader: model.zero_grad(); model(x).sqrt().sum().backward(); optimizer.step()",
            "gradient-not-finite",
        ),
        (
            """
            for i, (x, y) in enumerate(loader):
                loss = cross_entropy(model(x), y)
                if i % 2:
                    loss.backward(); optimizer.step(); optimizer.zero_grad()
            """,
            "batches-lost",
        ),
        (
            """
            accumulation_steps = 4
            for x, y in loader:
                (cross_entropy(model(x), y) / accumulation_steps).backward()
                optimizer.step(); optimizer.zero_grad()
            """,
            "accumulation-steps",
        ),
    ],
)
def test_steps_that_are_missing_or_too_many(text, fault, audit):
    assert audit(script(text))["verdict"] == f"FAILED: {fault}"


def test_the_call_is_learned_with_the_sense_of_its_mask(audit):
    text = """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.embed, self.head = nn.Embedding(20, 8), nn.Linear(8, 2)
                self.layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)

            def forward(self, pair):
                return self.head(self.layer(self.embed(pair[0]), src_key_padding_mask=pair[1])[:, 0])

        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        ids = torch.tensor([[3, 4, 5, 6, 0], [7, 8, 0, 0, 0]])
        for _ in range(3):
            cross_entropy(model((ids, ids {} 0)), torch.tensor([0, 1])).backward()
            optimizer.step(); optimizer.zero_grad()
    """
    right = audit(script(text.format("==")), only="padding")
    assert right and right.model["calls"] == ["model((ids, pads, ))"]
    assert audit(script(text.format("!=")), only="padding")["verdict"] == "FAILED: mask-inverted"


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("import argparse; argparse.ArgumentParser().parse_args()", "unrecognized arguments: --epochs 2"),
        ("\nopen('absent.txt')", r"train.py, line 11, raised FileNotFoundError"),
        ("model(rows[0][0][None])", "had trained no torch module"),
        (SOUND["gradients divided by hand"] + "\n        1 / 0", "raised ZeroDivisionError"),
    ],
)
def test_a_script_that_cannot_be_watched(text, reason, audit):
    with pytest.raises(UsageError, match=f"cannot be watched: .*{reason}"):
        audit(script(text), args=["--epochs", 2])


def test_naming_an_object_stops_the_top_level_at_its_first_step(audit):
    text = """
        assert __import__("sys").argv[1:] == ["--epochs", "1"]
        model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 3))
        model(rows[0][0]).sum().backward()
        torch.optim.SGD(model.parameters()).step()
        1 / 0
    """
    assert audit(f"{script(text)}:model", args="--epochs 1", only="sgd-step")


def test_a_script_with_a_trainer_gets_that_audit_and_sends_nothing(audit):
    text = """
        import huggingface_hub, runs
        trainer = runs.undivided()
        huggingface_hub.HfApi(endpoint="http://127.0.0.1:9").create_repo("mine")
        trainer.train()
        trainer.push_to_hub()
        trainer.model.config.rms_norm_eps = 0.1
        trainer.save_model("out")
    """
    report = audit(script(text, ""), only="accumulation,seed,clipping,round-trip", require="seed,clipping")
    assert {entry["fault"] for entry in report.findings} >= {"accumulation-scale", "changed-by-saving"}
    assert not report.unchecked[1:] and not Path("out").exists()


def test_an_adapter_that_is_saved_empty(audit):
    text = """
        import peft, setups
        model = peft.get_peft_model(setups.model(), peft.LoraConfig())
        optimizer = torch.optim.SGD(model.parameters(), 1e-9)
        model(torch.tensor([[5, 6]])).logits.sum().backward(); optimizer.step()
        model.save_pretrained("out", state_dict={})
    """
    assert audit(script(text), only="round-trip")["verdict"] == "FAILED: changed-by-saving"


def test_a_trainers_metric_and_the_remark_on_its_stock_loss(audit):
    def faults(trainer):
        report = audit(trainer, only="metrics")
        return [(e["fault"], e["counterexample"]["metrics"]) for e in report.findings + report.warnings]

    loss = ("metric-depends-on-batches", ["eval_loss"])  # `only` makes a remark a warning
    assert faults(with_accuracy()) == [loss]
    assert faults(with_accuracy(ignored=-1)) == [("metric-counts-ignored", ["eval_accuracy"]), loss]


def test_a_trainers_own_save_is_the_one_that_is_tried(faults):
    trainer = setups.language_model()
    trainer.save_model = lambda folder: setups.model().save_pretrained(folder)
    assert faults(trainer, "round-trip") == ["changed-by-saving"]


def test_a_loop_that_never_accumulates_gets_no_warning(audit):
    def loop(model, optimizer, loader, accumulation):
        for batch in loader:
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    report = audit(small_form(loop=loop, accumulation=1), only="accumulation,company")
    assert report and not report.warnings


def test_one_thread_unless_the_user_has_chosen(audit, monkeypatch):
    def counting(h, mask):
        assert torch.get_num_threads() == expected
        return h[:, 0]

    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        monkeypatch.setenv("OMP_NUM_THREADS", "2")
        expected = 2
        assert audit(counting, pooling=True, only="padding")
        monkeypatch.delenv("OMP_NUM_THREADS")
        expected = 1
        assert audit(counting, pooling=True, only="padding") and torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
