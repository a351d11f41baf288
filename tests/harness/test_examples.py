"""Texts and labels: a file as people save it gives the clean file's result, or names the row and cause."""

import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headcheck.auditing.subjects.data import read_data
from headcheck.support.errors import UsageError
from headcheck.support.examples import TooFewError, held_out_split, read_examples, read_labels, read_texts

TEXTS = ["café, bad", 'so "good"', ":)", "dull; long"]
CLEAN = 'text,label\n"café, bad",neg\n"so ""good""",pos\n:),pos\ndull; long,neg\n'
ROWS = list(zip(TEXTS, ["neg", "pos", "pos", "neg"], strict=True))
OBJECTS = [{"Text": text, "id": 1, "LABEL": label} for text, label in ROWS]
TABS = "".join(f"{label}\t{text}\n" for text, label in ROWS)


@pytest.fixture
def saved(tmp_path):
    def save(content, name="data.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    ("content", "note"),
    [
        (CLEAN, None),
        (CLEAN.replace("\n", "\r\n").encode("utf-8-sig"), None),
        (CLEAN.replace("\n", "\r").encode("utf-16-be"), None),
        (CLEAN.replace("\n", "\n\n , \n"), None),
        (CLEAN.replace('",', '" , '), None),
        (CLEAN.replace("é", "e\u0301"), None),
        (CLEAN.replace(" ", "\xa0"), None),
        (CLEAN.replace(":),pos", ":),ｐｏｓ."), "read the label 'ｐｏｓ.' as 'pos'"),
        (CLEAN.replace("label", "label,,").replace(":),pos", ":),pos,x"), "were not read: line 4"),
        (CLEAN.encode("cp1252"), "read as Windows-1252"),
        ('[draft] "Reviews, 2026\n\n' + CLEAN, "title, a rule or the header again: line 1"),
        (CLEAN.replace(":)", "\ufefftext,label\n:)"), "the header again: line 4"),
        (CLEAN.replace(":),pos", ":), POS "), "read the label 'POS' as 'pos'"),
        ('sep=;\nLabel;Review;\nneg;café, bad;\npos;so "good";\npos;:)\nneg;"dull; long"', "line 1"),
        (("label\tsentence\n" + TABS).encode("utf-16"), None),
        (TABS, "no header, so column 1 was taken for the labels"),
        (CLEAN.removeprefix("text,label\n"), "no header, so column 2 was taken for the labels"),
        ("\n\n".join(map(json.dumps, OBJECTS)), None),
        (json.dumps(OBJECTS, indent=2), None),
    ],
)
def test_every_form_gives_the_same_examples(saved, content, note):
    found = read_examples(saved(content))
    assert (found.texts, found.labels, found.classes) == (TEXTS, [0, 1, 1, 0], ["neg", "pos"])
    assert [note in line for line in found.notes] == ([True] if note else [])


def test_a_quoted_newline_stays_in_its_text_and_later_lines_keep_their_numbers(saved):
    for separator in ",\t":
        found = read_examples(saved('text,label\n"one\r\n\r\ntwo",a\nthree,b\n'.replace(",", separator)))
        assert (found.texts, found.places) == (["one\n\ntwo", "three"], ["line 2", "line 5"])
        assert found.notes[0].endswith("a quoted cell runs over several lines: line 2")


@pytest.mark.parametrize("texts", [['"opens', "between", 'closes"'], ['"Up" is fine', '"opens', "x"]])
def test_bare_quotes_in_tab_separated_text_swallow_no_row(saved, texts):
    content = "text\tlabel\n" + "".join(f"{text}\t{i % 2}\n" for i, text in enumerate(texts))
    assert read_examples(saved(content)).texts == texts


def test_numbers_are_one_class_however_written_and_sort_by_value(saved):
    found = read_examples(saved("text;label\na;10\nb;2,0\nc;+2\nd;1.0e+01\ne;-1\n"))
    assert (found.classes, found.labels) == (["-1", "2", "10"], [2, 1, 1, 2, 0])
    assert [found.index(name) for name in ("2.0", "3", "0.5")] == [1, None, None]


def test_columns_can_be_named(saved):
    path = saved("v1,Label,v2\nham,x,hello\nspam,x,win\n")
    found = read_examples(path, "V2", "v1")
    assert (found.texts, found.classes, found.index("SPAM")) == (["hello", "win"], ["ham", "spam"], 1)
    with pytest.raises(UsageError, match="the texts are the labels"):
        read_examples(path, "v1", "v1")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no examples"),
        ("text,label\n", "no examples"),
        ("v1,v2\na,s\na,t\na,u\nb,v\nb,w\nb,x\n", "first row has 'v1', 'v2'.*--text-column"),
        (TABS + "no tab\n", "line 5: with no header, each row must be one label and one text"),
        (CLEAN + "a, b,pos\n", "line 6: more cells"),
        (CLEAN + '"open,pos\nnext,neg\n', "line 6: not valid CSV"),
        (CLEAN + "Exported today\n", "line 6: the label is missing"),
        (CLEAN + "x,NaN\n", "line 6: the label is missing"),
        (CLEAN + " ,pos\n", "line 6: the text is missing"),
        (CLEAN + "Total,4\n", "line 6: the label 4 stands among names"),
        ("text,label\na,0.5\n", "line 2: the label '0.5' is not a class"),
        ("text,label\na,x\nb,X\n", "at least two classes"),
        ("text,Text,label\na,b,c\n", "two columns are headed text"),
        ("premise,hypothesis,label\na,b,c\n", "pairs of texts"),
        ('{"text": "a", "label": 1}\n\n{"text": "b"}', "line 3: there is no key 'label'"),
        ('{"text": "a", "label": 1}\n{"text": "b",\n', "line 3: not valid JSON"),
        ('{"text": "a", "label": 1}\n{"text": "a", "text": "b"}', "line 2: .*a key appears twice"),
        ('{"text": "a", "label": [1, 2]}', "line 1: the label is a list"),
        ('{"text": "\\ud83d", "label": 1}', "line 1: the text is not valid Unicode"),
        ('["a"]', "row 1: must be an object"),
        (b"\x1f\x8b\x08", "compressed"),
    ],
)
def test_a_bad_file_is_refused_with_its_row_and_cause(saved, content, cause):
    with pytest.raises(UsageError, match=rf"data\.csv.*{cause}"):
        read_examples(saved(content))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("new.txt", "good, really\n\nreview\n!?\n"),
        ("new.txt", "id\ttext\n1\tgood, really\n2\treview\n3\t!?\n"),
        ("new.csv", "Text\ngood, really\nreview\n!?\n"),
        ("new.csv", 'Title\nid,text\n1,"good, really"\n2,review\n3,!?\n'),
        ("new.jsonl", '"good, really"\n{"text": "review"}\n"!?"'),
    ],
)
def test_unlabelled_texts(saved, name, content):
    assert read_texts(saved(content, name)).texts == ["good, really", "review", "!?"]


def test_a_table_with_no_text_column_is_not_read_as_whole_lines(saved):
    for path in (saved("id,body\n1,hello\n"), saved(TABS, "new.txt")):
        with pytest.raises(UsageError, match="no header row has 'text'"):
            read_texts(path)


@pytest.mark.parametrize("content", ["1\n0\n1\n", "id,label\n7,1\n8,0\n9,1\n", "[1, 0, 1]"])
def test_labels_alone(saved, content):
    assert read_labels(saved(content)).labels == [1, 0, 1]


def test_the_audit_merges_spellings_too(saved):
    data = read_data(saved("text,label\na,Pos\nb,neg\nc,pos\nd,pos\n"), 0)
    assert (data.labels, [row["label"] for row in data.rows]) == (
        ["neg", "pos"],
        ["pos", "neg", "pos", "pos"],
    )


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(2, 30), min_size=2, max_size=4), st.integers(1, 3), st.floats(0.01, 0.9))
def test_the_split_is_stratified_and_keeps_copies_together(sizes, copies, share):
    keys = [(label, i) for label, size in enumerate(sizes) for i in range(size)] * copies
    train, held = held_out_split([label for label, _ in keys], keys, share, seed=0)
    assert sorted(train + held) == list(range(len(keys)))
    assert not {keys[i] for i in train} & {keys[i] for i in held}
    for label, size in enumerate(sizes):
        count = sum(keys[i][0] == label for i in held) / copies
        assert 1 <= count < size and abs(count - share * size) <= max(1, size * share - size + 1)


def test_a_class_of_one_distinct_text_cannot_be_split():
    with pytest.raises(TooFewError) as caught:
        held_out_split([0, 0, 1, 1], ["a", "b", "c", "c"], 0.2, seed=0)
    assert caught.value.label == 1


def test_reading_needs_no_torch():
    code = "import sys, headcheck.support.examples; sys.exit(bool({'torch', 'numpy'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
