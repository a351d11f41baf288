"""Ordinary tests do not notice containment, and misuse of it is refused."""

import pickle
import subprocess
import sys

import pytest

from headcheck import sandbox
from headcheck.support.errors import HarnessError, UsageError

SUITE = """
    import asyncio, concurrent.futures, getpass, shutil, signal, sqlite3, subprocess, sys, tempfile
    import pytest, torch
    from hypothesis import given, settings, strategies as st
    from safetensors.torch import load_file, save_file

    def test_files(tmp_path):
        (tmp_path / "a").mkdir()
        (tmp_path / "a/x").write_text("1")
        shutil.copy(tmp_path / "a/x", tmp_path / "y")
        shutil.copytree(tmp_path / "a", tmp_path / "b")
        shutil.move(tmp_path / "y", tmp_path / "b/y")
        assert sorted(p.name for p in (tmp_path / "b").iterdir()) == ["x", "y"]
        with tempfile.TemporaryDirectory() as folder:
            assert sqlite3.connect(folder + "/db").execute("create table t(x)")
        (tmp_path / "empty").touch()
        assert (tmp_path / "empty").exists()
        assert getpass.getuser()

    def test_threads_and_asyncio():
        with concurrent.futures.ThreadPoolExecutor(16) as pool:
            assert sum(pool.map(abs, range(100))) == 4950
        assert asyncio.run(asyncio.to_thread(abs, -1)) == 1

    def test_subprocesses():
        assert subprocess.check_output([sys.executable, "-c", "print(6 * 7)"]) == b"42\\n"
        with pytest.raises(subprocess.TimeoutExpired):
            subprocess.run(["sleep", "20"], timeout=0.01)

    def test_training(tmp_path, capfd):
        from headcheck.impl import layers
        model, x = torch.nn.Linear(4, 1), torch.randn(16, 4)
        optimizer, losses = torch.optim.AdamW(model.parameters(), 0.05), []
        for _ in range(20):
            optimizer.zero_grad()
            losses.append(model(x).square().mean())
            losses[-1].backward()
            optimizer.step()
        assert losses[-1] < losses[0]
        save_file(model.state_dict(), tmp_path / "m")
        torch.save(load_file(tmp_path / "m"), tmp_path / "t")
        torch.testing.assert_close(torch.load(tmp_path / "t")["weight"], model.weight.data)

    @settings(max_examples=5, deadline=None)
    @given(st.text())
    def test_hypothesis(text):
        assert text.encode().decode() == text
"""


@pytest.mark.full
def test_an_honest_suite_passes(parent):
    code = """
        import contextlib, io, pytest
        with contextlib.redirect_stdout(io.StringIO()) as output:
            status = pytest.main(['-q', '-p', 'no:cacheprovider', '-c', os.devnull, '--rootdir=.',
                                  '--confcutdir=.', 'test_honest.py'])
        value = output.getvalue()
    """
    warm = "import os, torch, pytest, hypothesis; os.environ['PYTEST_DISABLE_PLUGIN_AUTOLOAD'] = '1'"
    outcome = parent.run(code, private=parent.folder({"test_honest.py": SUITE}), warm=warm)
    assert "5 passed" in outcome.get("value", ""), outcome.get("value", outcome)


def test_everyday_file_handling(parent):
    code = """
        import shutil, tempfile
        Path('a').touch(); Path('a').touch()
        shutil.copy2('a', 'b')
        with tempfile.NamedTemporaryFile() as file:
            value = Path(file.name).parent == Path.cwd(), Path('b').exists()
    """
    assert parent.run(code)["value"] == [True, True]


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_pools_and_locks(parent, method):
    code = f"""
        import concurrent.futures, multiprocessing
        context = multiprocessing.get_context({method!r})
        total = context.Value('i', 0)
        def count():
            for _ in range(500):
                with total.get_lock():
                    total.value += 1
        workers = [context.Process(target=count) for _ in range(3)]
        [each.start() for each in workers], [each.join() for each in workers]
        with context.Pool(2) as pool, concurrent.futures.ProcessPoolExecutor(2, context) as executor:
            value = total.value, pool.map(abs, [-1, -2]), list(executor.map(abs, [-3]))
    """
    outcome = parent.run(code)
    assert outcome.get("value") == [1500, [1, 2], [3]], outcome


@pytest.mark.full
def test_a_pool_returns_tensors(parent):
    code = """
        import multiprocessing, torch
        value = multiprocessing.Pool(1).apply(torch.ones, [2]).tolist()
    """
    assert parent.run(code, warm="import torch").get("value") == [1, 1]


@pytest.mark.parametrize(
    ("code", "rule"),
    [
        ("multiprocessing.Manager()", "a Manager needs a socket"),
        ("multiprocessing.get_context('spawn').Pool(1)", "write only in its own"),
        pytest.param(
            "import torch; list(torch.utils.data.DataLoader(torch.ones(4, 2), num_workers=1))",
            "no /dev/shm",
            marks=pytest.mark.full,
        ),
    ],
)
def test_what_multiprocessing_cannot_do_is_put_down_to_containment(parent, code, rule):
    script = f"""
        import multiprocessing
        from headcheck.sandbox import refusals
        try:
            {code}
        except (EOFError, OSError, RuntimeError) as error:
            value = str(refusals.explain(error))
    """
    outcome = parent.run(script, warm="import torch" if "torch" in code else "")
    assert rule in outcome.get("value", ""), outcome


def test_a_threaded_process_is_refused(parent):
    code = """
        import threading, time
        from headcheck import sandbox
        threading.Thread(target=time.sleep, args=[5], daemon=True).start()
        sandbox.enter(sandbox.Policy(), Path.cwd())
    """
    assert "other threads" in parent.run(code, protections=[])["message"]


def test_a_host_that_forbids_containment_is_reported_and_refused(parent):
    code = """
        import errno, pyseccomp
        from headcheck import sandbox
        host = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
        host.add_rule(pyseccomp.ERRNO(errno.ENOSYS), 444)  # landlock_create_ruleset
        host.load()
        os.environ['PYTHONPATH'] = os.pathsep.join(sys.path)
        value = {each.name: each.on for each in sandbox.available()}
        try:
            sandbox.enter(sandbox.Policy(hidden=('/unseen',)), Path.cwd())
        except Exception as error:
            value['refusal'] = str(error)
    """
    if parent.python != sys.executable:
        pytest.skip("the trial needs this environment's own Python")
    found = parent.run(code, protections=[])["value"]
    assert "Landlock" in found.pop("refusal")
    assert found == {name: name != "files" for name in sandbox.PROTECTIONS}


def test_other_systems_have_no_protection(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert {(each.on, each.detail) for each in sandbox.available()} == {(False, "needs Linux")}
    sandbox.enter(sandbox.Policy(protections=frozenset()), tmp_path)
    with pytest.raises(HarnessError, match="needs Linux"):
        sandbox.enter(sandbox.Policy(), tmp_path)


def test_importing_loads_nothing_heavy_or_linux_only():
    code = "import sys, headcheck.sandbox; print({'torch', 'pyseccomp', 'py_landlock'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_policy_is_a_checked_value():
    policy = sandbox.Policy(hidden=("a",))
    assert {policy: 1}[pickle.loads(pickle.dumps(policy))] == 1
    with pytest.raises(UsageError, match="choose from"):
        sandbox.Policy(protections=frozenset({"file"}))
    with pytest.raises(UsageError, match="memory_mib"):
        sandbox.Policy(memory_mib=0)
