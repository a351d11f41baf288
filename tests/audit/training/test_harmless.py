"""An audit spends nothing that the user's code can reach, in memory or on disk."""

import copy
import csv
import itertools
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import types
from os import remove
from pathlib import Path

import numpy as np
import pytest
import setups
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.functional import cross_entropy


def parts(after_step=lambda model: None, after_epoch=lambda model: None):
    def loop(model, optimizer, loader, accumulation):
        for i, (x, y) in enumerate(loader, 1):
            (cross_entropy(model(x), y) / accumulation).backward()
            if i % accumulation == 0:
                optimizer.step()
                optimizer.zero_grad()
                after_step(model)
        after_epoch(model)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(20, 8), nn.Flatten(), nn.Linear(32, 2))
    rows = [(torch.randint(20, (4,)), i % 2) for i in range(32)]
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    return {"model": model, "optimizer": optimizer, "rows": rows, "loop": loop, "accumulation": 2}


def files():
    return {p: p.is_file() and (p.read_bytes(), p.stat().st_mtime_ns) for p in Path().rglob("*")}


SCRIPT = """
def epoch(model, optimizer, loader, accumulation):
    global seen, best
    for x, y in loader:
        scaler.scale(cross_entropy(model(x), y) / accumulation).backward()
        seen += 1
        if seen % accumulation == 0:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            helpers.advance()
    best = seen = seen + 1
"""


def test_globals_of_the_loop_and_of_its_helpers(audit):
    run, helpers = parts(), types.ModuleType("my_helpers")
    helpers.schedule = torch.optim.lr_scheduler.LinearLR(run["optimizer"], 1.0, 0.0, total_iters=8)
    exec("def advance(): schedule.step()", vars(helpers))
    scaler = torch.amp.GradScaler("cpu", growth_interval=1)
    scaler.scale(torch.ones(1))
    scope = {"scaler": scaler, "seen": 0, "helpers": helpers, "cross_entropy": cross_entropy}
    exec(SCRIPT, scope)
    assert audit(run | {"loop": scope["epoch"]}, require="accumulation,optimizer")  # each epoch counts from 0
    assert (run["optimizer"].param_groups[0]["lr"], helpers.schedule.last_epoch) == (0.01, 0)
    assert (scaler.get_scale(), scope["seen"], "best" in scope) == (65536, 0, False)


def test_closures_attributes_defaults_and_generators(audit):
    class Meter:
        __slots__ = ("total",)
        calls = 0

        def __call__(self):
            self.total += 1
            Meter.calls += 1

    meter, steps, counter, history, counts = Meter(), 0, itertools.count(), {"losses": []}, np.zeros(2)
    dice = random.Random(0), np.random.default_rng(0), torch.Generator().manual_seed(0)
    meter.total, average = 0, parts()["model"]

    def after_step(model, history=history):
        nonlocal steps
        steps += next(counter)
        meter()
        history["losses"].append((dice[0].random(), dice[1].random(), torch.rand(1, generator=dice[2])))
        counts[0] += 1
        for slow, fast in zip(average.eval().parameters(), model.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.5)

    weights, untouched = copy.deepcopy(average.state_dict()), copy.deepcopy(dice)
    assert audit(parts(after_step), require="accumulation")
    assert (meter.total, Meter.calls, steps, next(counter), len(history["losses"]), counts[0]) == (0,) * 6
    assert (dice[0].random(), dice[1].random()) == (untouched[0].random(), untouched[1].random())
    assert torch.equal(dice[2].get_state(), untouched[2].get_state()) and average.training
    torch.testing.assert_close(average.state_dict(), weights, rtol=0, atol=0)


def test_a_collator_that_changes_its_rows(audit):
    def collate(rows):
        for row in rows:
            row["x"].clamp_(max=9)
        return torch.stack([row["x"] for row in rows]), torch.tensor([row.pop("y") for row in rows])

    run = parts()
    rows = [{"x": x.clone(), "y": y} for x, y in run["rows"]]
    audit(run | {"rows": rows, "collate": collate})
    assert [(row["x"].tolist(), row["y"]) for row in rows] == [(x.tolist(), y) for x, y in run["rows"]]


def test_a_tracker_hears_nothing(audit):
    wandb = types.ModuleType("wandb")
    wandb.log = lambda values: pytest.fail("it was told")
    assert audit(parts(lambda model: wandb.log({"loss": 1})), require="accumulation")


def test_files_are_neither_changed_nor_added(audit, reproduces, tmp_path):
    for name in ("last.pt", "log.txt", "old/a.pt", "stale.pt", "out/model.safetensors", "out/tokenizer.json"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("yesterday")
    words = setups.tokenizer()

    def save(model):
        os.rename("last.pt", "previous.pt")  # noqa: PTH104
        torch.save(model.state_dict(), tmp_path / "last.pt")
        model.load_state_dict(torch.load("last.pt"))
        shutil.copy2("last.pt", "log.txt")
        shutil.rmtree("old")
        Path("old").mkdir()
        os.link("stale.pt", "best.pt")
        Path("best.pt").write_text("today")
        Path("stale.pt").unlink()
        Path("new/deep").mkdir(parents=True)
        np.save("new/deep/a.npy", np.ones(1))
        torch.save({}, "new/b.pt")
        Path("new").rename("newer")
        save_file(model.state_dict(), "out/model.safetensors")
        words.save_pretrained("out")
        assert type(words).from_pretrained("out")("a") == words("a")
        sqlite3.connect("runs.db").execute("CREATE TABLE steps (loss)")
        print("step", file=log, flush=True)
        table.writerow([1])
        torch.jit.save(torch.jit.script(nn.ReLU()), "out/model.safetensors")

    with Path("open.txt").open("w") as log:
        table, before = csv.writer(log), files()
        assert audit(parts(after_epoch=save), require="accumulation,optimizer")
        assert files() == before
        stale = parts(after_epoch=save) | {"optimizer": torch.optim.SGD([torch.ones(1)])}
        assert reproduces(audit(stale, only="optimizer").findings[0], lambda: stale)
        assert files() == before
        log.write("mine")
    assert Path("open.txt").read_text() == "mine"


def test_a_file_that_writes_as_it_is_loaded(audit):
    Path("train.log").write_text("yesterday")
    Path("pool.py").write_text("open('train.log', 'w').close()\ndef first(h, mask): return h[:, 0]")
    before = files()
    assert audit("pool.py:first", pooling=True)
    assert files() == before


@pytest.mark.parametrize(
    ("act", "reason"),
    [
        (lambda model: remove("last.pt"), "does not change"),  # noqa: PTH107
        (lambda model: subprocess.run([sys.executable, "-c", "open('last.pt', 'w')"]), "starts a program"),
        (lambda model, held=[(i for i in range(9))]: next(held[0]), "would use up"),
    ],
)
def test_what_can_be_neither_redirected_nor_put_back_is_refused(act, reason, audit):
    Path("last.pt").write_text("yesterday")
    report = audit(parts(act), only="accumulation")
    assert not report and reason in report.unchecked[0]
    assert Path("last.pt").read_text() == "yesterday"


def test_an_open_database_is_only_read(audit):
    database = sqlite3.connect("runs.db", isolation_level=None)
    database.execute("CREATE TABLE steps (loss)")
    report = audit(parts(lambda model: database.execute("INSERT INTO steps VALUES (1)")), only="accumulation")
    assert "readonly" in report.unchecked[0]
    database.execute("INSERT INTO steps VALUES (2)")
    assert database.execute("SELECT loss FROM steps").fetchall() == [(2,)]


def test_a_stream_is_named_as_not_checked(audit):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(setups.language_model().train_dataset)

    trainer = setups.language_model(max_steps=2)
    trainer.train_dataset = Stream()
    assert any("the stream" in sentence for sentence in audit(trainer, only="labels").unchecked)
