"""Which values are secrets, and that no usual way of writing one gets past. All of them are made up."""

import base64
import json
import reprlib
import urllib.parse

import pytest
from _pytest._io.saferepr import saferepr

from headcheck import cli
from headcheck.support.redaction import Secrets, dotenv_variables
from headcheck.support.reporting import Report

KEY = "madeup_7Hq2Lx9Zr4Tb8Wc1Nv5Ks3Yd"
ODD = "made'up \"pä\\ss/wörd+&<\n2"


def hide(text, public="", **variables):
    return Secrets(variables.items(), public).hide(text)


@pytest.mark.parametrize("value", [KEY, ODD, "hunter22", "made-up-and-only-words"])
@pytest.mark.parametrize(
    "written",
    [
        str,
        str.upper,
        ascii,
        lambda value: repr(repr(value)),
        lambda value: repr(value.encode()),
        json.dumps,
        urllib.parse.quote,
        urllib.parse.quote_plus,
        lambda value: value.encode().hex(),
        *(lambda value, n=n: base64.b64encode(f"{'bob:'[:n]}{value}".encode()).decode() for n in range(3)),
    ],
)
@pytest.mark.parametrize("name", ["DB_PASSWORD", "ANYTHING"])
def test_a_secret_is_hidden_however_it_is_written(name, value, written):
    before, marker, after = hide(f"sent <{written(value)}> twice", **{name: value}).partition(f"${{{name}}}")
    assert marker and before.startswith("sent <") and after.endswith("> twice")
    assert len(before + after) <= len("sent <> twice") + 8  # quotes, or the ends of base64


@pytest.mark.parametrize(
    ("text", "left"),
    [
        (reprlib.repr(f"Bearer {KEY}"), "'Bearer ${T_KEY}...${T_KEY}'"),
        (saferepr(KEY, maxsize=18), "'${T_KEY}...${T_KEY}'"),
        (f"[{KEY[9:20]}]", "[${T_KEY}]"),
        (f"{KEY}{KEY} {KEY[:6]}…", "${T_KEY}${T_KEY} ${T_KEY}…"),
        ("madeup, and nothing more", "madeup, and nothing more"),
    ],
)
def test_what_a_repr_or_a_slice_leaves_is_hidden(text, left):
    assert hide(text, T_KEY=KEY) == left


@pytest.mark.parametrize(
    "value",
    [
        "postgres://bob:s3%40cret@db.invalid/shop",
        "host=db.invalid password=s3@cret user=bob",
        '{"user": "bob", "client_secret": "s3@cret"}',
    ],
)
def test_the_password_within_a_longer_value_is_hidden(value):
    assert hide("bob may not use s3@cret", DATABASE=value) == "bob may not use ${DATABASE}"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("DEBUG", "1"),
        ("API_KEY", "test"),
        ("TOKENIZERS_PARALLELISM", "false"),
        ("MAX_TOKENS", "4096"),
        ("STAGE", "production"),
        ("DEVICES", "0,1,2,3,4,5"),
        ("VERSION", "3.11.7.2024"),
        ("DATA", "/no/such/folder/0123456789abcdef"),
        ("DATA", r"C:\Users\someone\data"),
        ("SSH_KEY", __file__),
        ("MODEL", "named-in-the-code"),
    ],
)
def test_harmless_values_stay(name, value):
    assert hide(f"got {value}", "load('named-in-the-code')", **{name: value}) == f"got {value}"


def test_a_key_is_hidden_even_if_the_code_has_a_copy():
    assert hide(KEY, f"DEFAULT = {KEY!r}", ID=KEY) == "${ID}"


def test_an_address_hides_no_other_address():
    other = "https://api.example.invalid/v1"
    assert hide(other, SERVICE="https://api.example.invalid/v2") == other


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_dotenv_file_is_read_as_people_save_it(encoding):
    text = "A=1\r\n# B=2\r\nexport C='x y'  # why\r\nnot a setting\r\nD=\"two\r\nlines\"\r\nE=\r\n"
    assert dotenv_variables(text.encode(encoding)) == [("A", "1"), ("C", "x y"), ("D", "two\nlines")]


def test_errors_and_reports_of_code_in_our_own_process_hold_no_credential(tmp_path, monkeypatch, capsys):
    class Quoting(Report):
        quotes_programs = True

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MODEL", "someone/some-model")
    (tmp_path / ".env").write_text(f"HUB={KEY}\n")
    report = Quoting({"notes": [{"text": f"someone/some-model refused {KEY}"}]})
    assert report["notes"] == [{"text": "someone/some-model refused ${HUB}"}]
    assert cli.main(["verify", f"{KEY}.py"]) == 2
    assert "${HUB}.py" in capsys.readouterr().err
