"""No value of a variable or a `.env` file reaches a report, the cache or a written test. All are made up."""

import os
import re
import subprocess
import sys

import pytest

from headcheck import cli
from headcheck.support.redaction import Secrets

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


COMPUTED = """
import os
import dotenv

AT_IMPORT = int(os.environ["DOOR_PIN"])


def next_code():
    return AT_IMPORT + 2


def stored_code():
    return int(dotenv.dotenv_values(".env")["SAFE_PIN"]) + 2


def doubled(code):
    return code * 2
"""
COMPUTED_TESTS = """
import os
import lib

def test_unchecked():
    lib.next_code(), lib.stored_code(), lib.doubled(int(os.environ["DOOR_PIN"]) + 2)
    lib.doubled(lib.stored_code())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="writing tests needs the sandbox")
def test_no_number_computed_from_a_secret_is_written_or_shown(tmp_path, monkeypatch, capsys):
    files = {"lib.py": COMPUTED, "test_lib.py": COMPUTED_TESTS, ".env": "SAFE_PIN=640071\n"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DOOR_PIN", "730051")
    command = ["mutate", "--generated", "--source=lib.py", "--operators=mutmut", "--no-cache"]
    assert cli.main([*command, "--write-tests", "written"]) == 1
    written = (tmp_path / "written" / "test_lib_survivors.py").read_text()
    assert re.findall(r"def test_([a-z]+)", written) == ["doubled"]
    printed = capsys.readouterr().out
    assert "returned #, where the original returned #" in printed
    assert not re.search("7300|6400|14601|12801", written + printed)
    assert (tmp_path / ".env").read_text() == files[".env"]


def test_a_decoy_owes_a_credential_only_its_shape():
    def decoys(pin, password):
        url = f"postgres://app:{password}@db/shop"
        return Secrets([("PIN", pin), ("DATABASE_URL", url), ("LANG", "en_US.UTF-8")]).decoys()

    found = decoys("730051", "Kq7-zz1x")
    assert found == decoys("118204", "Ab3-yw9t") and found.keys() == {"PIN", "DATABASE_URL"}
    assert re.fullmatch(r"postgres://app:[A-Z][a-z]\d-[a-z]{2}\d[a-z]@db/shop", found["DATABASE_URL"])
