"""No value of a variable or a `.env` file reaches a report, the cache or a written test. All are made up."""

import os
import subprocess
import sys

import pytest

from headcheck import cli

TOKEN, STORED, INHERITED = "madeup_7Hq2Lx9Zr4Tb8Wc1Nv5Ks3Yd", "Pw4kD0tenv8Fil3x", "only-a-child-reads-this"
LIBRARY = """
def header(token):
    return "Bearer " + token + "!"


def checksum():
    import os, zlib
    return zlib.crc32(os.environ["HUB_TOKEN"].encode()) + 1


def tail(token):
    return token[9:]


def same(text):
    return text[0:]
"""
TESTS = """
import os, subprocess
import dotenv, pytest
import lib

STORED = dotenv.dotenv_values(".env")["STORED"]


@pytest.mark.parametrize("text", [STORED])
def test_case(text):
    assert lib.same(text) == text


def test_unchecked(tmp_path):
    lib.header(os.environ["HUB_TOKEN"]), lib.checksum(), lib.tail(os.environ["HUB_TOKEN"])
    assert not os.path.exists("cache/" + os.environ["HUB_TOKEN"])


def test_broken():
    assert subprocess.getoutput("echo $NOTE") == f"retries: {os.environ['RETRIES']}"
"""


@pytest.mark.skipif(sys.platform != "linux", reason="writing tests needs the sandbox")
def test_no_secret_leaves_the_gate(tmp_path, monkeypatch, capsys):
    root = tmp_path / "project"
    root.mkdir()
    for name, text in {"lib.py": LIBRARY, "test_lib.py": TESTS, ".env": f"STORED={STORED}\n"}.items():
        (root / name).write_text(text)
    monkeypatch.chdir(root)
    variables = {"HUB_TOKEN": TOKEN, "NOTE": INHERITED, "RETRIES": "1", "HEADCHECK_CACHE_DIR": "../cache"}
    for name, value in (variables | {"GITHUB_STEP_SUMMARY": "../summary.md"}).items():
        monkeypatch.setenv(name, value)
    outputs = [f"--{format}=../report.{format}" for format in ("json", "html", "junit", "stryker")]
    command = ["mutate", "--generated", "--source=lib.py", "--operators=mutmut", "--github", *outputs]
    assert cli.main([*command, "--write-tests", "written"]) == 1
    printed = "".join(capsys.readouterr())

    files = [path for path in tmp_path.rglob("*") if path.is_file() and path.name != ".env"]
    everything = printed + "".join(path.read_text().replace("\\", "") for path in files)
    for secret in (TOKEN, STORED, INHERITED):
        assert [part for at in range(len(secret) - 7) if (part := secret[at : at + 8]) in everything] == []
    assert "test_case[${STORED}]" in everything and "${NOTE}" in printed and "retries: 1" in printed

    written = (root / "written" / "test_lib_survivors.py").read_text()
    assert 'token = os.environ["HUB_TOKEN"]' in written
    assert "checksum" not in written and "tail" not in written
    assert "would give away the value of an environment variable" in printed
    other = os.environ | {"HUB_TOKEN": "another", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    subprocess.run([sys.executable, "-m", "pytest", "-q", "written"], env=other, check=True)
