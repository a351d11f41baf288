"""Compiling the kernel on first use: once, for the right processor, and only where it can be done."""

import shlex

import pytest
import torch

from headcheck.impl.fast import cpu, native


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "answer.c"
    path.write_text("int answer(void) { return 42; }")
    return path


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """A compiler without OpenMP, on Linux. Gives the options of each call since the last look."""
    script, log = tmp_path / "our cc", tmp_path / "calls"
    script.write_text(f'echo "$@" >> "{log}"\ncase "$*" in *-fopenmp*) exit 1;; esac\nexec cc "$@"\n')
    monkeypatch.setenv("CC", shlex.join(["sh", str(script)]))
    monkeypatch.setattr(native.sys, "platform", "linux")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")

    def calls():
        lines = log.read_text().splitlines() if log.exists() else []
        log.unlink(missing_ok=True)
        return [line.partition(" /")[0] for line in lines]

    return calls


def test_a_library_is_compiled_once_for_each_source_and_machine(source, compiler, monkeypatch):
    assert native.load(source).answer() == 42
    assert compiler() == ["-O3 -shared -fPIC -fopenmp", "-O3 -shared -fPIC"]
    assert native.load(source).answer() == 42
    assert compiler() == []
    source.write_text("int answer(void) { return 43; }")
    assert native.load(source).answer() == 43
    monkeypatch.setattr(native.platform, "machine", lambda: "another")
    native.load(source)
    monkeypatch.setattr(native.sys, "platform", "darwin")
    compiler()
    native.load(source)
    assert compiler() == ["-O3 -shared -fPIC"]
    assert [path.suffix for path in (source.parent / "__pycache__").iterdir()] == [".so"] * 4


@pytest.mark.parametrize(("capability", "wide"), [("AVX2", True), ("AVX512", True), ("SVE256", False)])
def test_wide_vectors_only_where_the_processor_has_them(monkeypatch, capability, wide):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert {flag in command for command in native._commands() for flag in ("-mavx2", "-mf16c")} == {wide}


def test_a_library_is_built_beside_its_place_so_that_one_rename_puts_it_there(source, monkeypatch):
    places, compile_ = [], native._compile
    monkeypatch.setattr(native, "_compile", lambda file, to: (places.append(to), compile_(file, to)))
    native.load(source)
    assert [place.parents[1] for place in places] == [source.parent / "__pycache__"]


def test_a_damaged_library_is_replaced(source, tmp_path):
    native.load(source)
    (library,) = (tmp_path / "__pycache__").iterdir()
    (tmp_path / "copy" / "__pycache__").mkdir(parents=True)
    (tmp_path / "copy" / "__pycache__" / library.name).write_text("not a library")
    assert native.load(source.rename(tmp_path / "copy" / source.name)).answer() == 42


def test_an_installation_that_cannot_be_written_to(source):
    (source.parent / "__pycache__").touch()
    assert native.load(source).answer() == 42


def test_the_compiler_is_quoted_when_it_fails(source, capfd):
    source.write_bytes(b"#error no such luck \xff\n")
    with pytest.raises(OSError, match="no such luck"):
        native.load(source)
    assert capfd.readouterr() == ("", "")
    assert list((source.parent / "__pycache__").iterdir()) == []


def test_no_compiler_is_a_warning(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "missing"))
    with pytest.warns(UserWarning, match="slower without a C compiler.*missing"):
        assert cpu.kernel.__wrapped__() is None


def test_the_kernel_is_in_use_here():
    assert cpu.kernel() is cpu.kernel() is not None
