import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from headcheck import cli
from headcheck.support.decoding import decode, decode_source, using_encoding
from headcheck.support.errors import UsageError
from headcheck.support.files import read_source, read_text, read_toml

TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), max_size=12)


@settings(derandomize=True, max_examples=300)
@given(TEXT, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]))
@example("‖x‖", "utf-8")
@example("±0.5", "utf-8")
def test_unicode_is_never_taken_for_anything_else(text, encoding):
    notes = []
    assert decode(f"=,{text}\r\n".encode(encoding), tell=notes.append) == f"=,{text}\n"
    assert notes == []


def test_an_assumed_code_page_is_noted_and_a_named_one_is_used(tmp_path, caplog):
    (path := tmp_path / "roster.csv").write_bytes("Иван".encode("cp1251"))
    assert read_text(path) == "Èâàí"
    assert "roster.csv" in caplog.text and "--encoding" in caplog.text
    caplog.clear()
    with using_encoding("cp1251"):
        assert (read_text(path), decode("Иван".encode())) == ("Иван", "Иван")
    assert not caplog.text
    with using_encoding("ascii"):
        read_text(path)
    assert "some characters were lost" in caplog.text


@pytest.mark.parametrize("name", ["klingon", "hex", "a\0b"])
def test_an_unknown_encoding_is_refused(name, capsys):
    assert cli.main(["verify", "--encoding", name]) == 2
    assert "no such encoding" in capsys.readouterr().err


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("encoding", "word"), [("cp1251", "Иван"), ("latin-1", "Ã©"), ("shift_jis", "学生")])
def test_a_source_keeps_its_declared_encoding(encoding, word, end, tmp_path, caplog):
    source = f"#!python{end}# -*- coding: {encoding} -*-{end}word = '{word}'{end}"
    (path := tmp_path / "a.py").write_bytes(source.encode(encoding))
    with using_encoding("gbk"):
        exec(read_source(path).encode(), names := {})
    assert names["word"] == word and not caplog.text


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-8-sig", "cp1252"])
def test_a_source_that_was_saved_again_outgrows_its_declaration(encoding):
    exec(decode_source("# coding: utf-8\nword = 'café'\n".encode(encoding)).encode(), names := {})
    assert names["word"] == "café"


def test_deep_toml_is_refused_by_name(tmp_path):
    (path := tmp_path / "deep.toml").write_text(f"a = {'[' * 5000}{']' * 5000}")
    with pytest.raises(UsageError, match=r"deep\.toml"):
        read_toml(path)


def test_a_command_says_once_that_it_assumed_a_code_page(tmp_path, capsys):
    (path := tmp_path / "assignment.toml").write_bytes('extends = "heads"\nname = "Иван"'.encode("cp1251"))
    assert cli.main(["start", str(tmp_path / "a"), "--assignment", str(path)]) == 0
    assert capsys.readouterr().err.count("read as Windows-1252") == 1
    assert cli.main(["start", str(tmp_path / "b"), "--assignment", str(path), "--encoding", "cp1251"]) == 0
    assert capsys.readouterr().err == ""
