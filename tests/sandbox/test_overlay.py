"""Redirectors nest, as when a training step is audited within a script."""

import contextlib
import os

from headcheck.sandbox.overlay import Overlay, Redirector


def test_a_layer_sees_the_one_below_and_changes_neither_it_nor_the_disk(tmp_path):
    work, layers = tmp_path / "work", tmp_path / "layers"
    work.mkdir()
    log = work / "runs" / "log"

    @contextlib.contextmanager
    def layer(name):
        with Redirector(Overlay(lambda path: not path.startswith(str(work)), layers / name)) as redirector:
            redirector.install()
            yield

    with layer("lower"):
        log.parent.mkdir()
        log.write_text("a")
        with layer("upper"):
            with log.open("a") as file:
                file.write("b")
            kept = os.stat
            assert log.read_text() == "ab" and kept(log).st_size == 2
        assert log.read_text() == "a" and kept(log).st_size == 1
    assert not list(work.iterdir())
