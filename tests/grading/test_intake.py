import struct
import unicodedata
import zipfile
import zlib
from datetime import UTC, datetime

import pytest

from headcheck.grading import tree
from headcheck.grading.intake import open_class
from headcheck.grading.people import Person
from headcheck.grading.unpack import Unopenable, unpack
from headcheck.support.decoding import using_encoding
from headcheck.support.errors import HarnessError, UsageError
from headcheck.support.names import file_stem

A, B = "def test_a(): assert 1\n", "def test_a(): assert 2\n"
either = pytest.mark.parametrize("container", ["class", "class.zip"])


def read(path):
    with open_class(path, ["heads"]) as found:
        return found, {
            s.name: {str(p): data.decode() for p, data in unpack(s.folder, "heads").files.items()}
            for s in found.submissions
        }


@either
@pytest.mark.parametrize("wrapper", ["", "hw3/", "downloads/hw3/"])
def test_plain_folders_zips_and_files(lay_out, zipped, container, wrapper):
    files = {
        "student-01/work/final/test_heads.py": A,
        "student-02.zip": zipped({"work/test_heads.py": B, "__MACOSX/work/._test_heads.py": "\0"}),
        "student-03.py": A,
        "student-04/essay.txt": "no tests",
        "README.md": "",
        "__MACOSX/._student-01": "",
    }
    found, work = read(lay_out({wrapper + path: data for path, data in files.items()}, container))
    assert work == {
        "student-01": {"test_heads.py": A},
        "student-02": {"test_heads.py": B},
        "student-03": {"student-03.py": A},
        "student-04": {"essay.txt": "no tests"},
    }
    assert found.notes == ["README.md was left out: it is in no submission."]


@either
@pytest.mark.parametrize(
    "path",
    [
        "test_heads.py",
        "work.ipynb",
        "heads/layers.py",
        "tests/test_heads.py",
        "work/test_heads.py",
        "a/b/test_x.py",
    ],
)
def test_a_class_of_one_keeps_the_students_name(lay_out, container, path):
    assert list(read(lay_out({f"student-01/{path}": A}, container))[1]) == ["student-01"]


@either
def test_a_class_of_one_with_several_files(lay_out, container):
    files = {"student-01/test_pool.py": A, "student-01/test_loss.py": B}
    assert list(read(lay_out(files, container))[1]) == ["student-01"]


@either
def test_canvas(lay_out, zipped, container):
    files = {
        "studenta_11_900_test_heads-1.py": B,
        "studenta_11_901_heads-2.py": "mine",
        "studentb_LATE_12_1000_test_heads.py": B,
        "studentb_LATE_12_999_test_heads.py": A,
        "studentc_13_904_work_1_2_final.zip": zipped({"tests/test_heads.py": A}),
        "studentc_14_905_test_heads.py": B,
        "studentd_15_text.html": "see my email",
    }
    found, work = read(lay_out(files, container))
    assert found.shape == "canvas"
    assert work == {
        "studenta": {"test_heads.py": B, "heads.py": "mine"},
        "studentb": {"test_heads.py": B},
        "studentc_13": {"test_heads.py": A},
        "studentc_14": {"test_heads.py": B},
        "studentd": {"studentd_15_text.html": "see my email"},
    }
    assert [s.person.canvas_id for s in found.submissions] == ["11", "12", "13", "14", "15"]
    assert [s.name for s in found.submissions if s.late] == ["studentb"]


def test_dated_names_are_not_canvas(lay_out, zipped):
    files = {f"student{c}_2026_01_31.zip": zipped({"test_heads.py": A}) for c in "ab"}
    found, work = read(lay_out(files))
    assert (found.shape, list(work)) == ("plain", ["studenta_2026_01_31", "studentb_2026_01_31"])


def test_a_download_left_zipped_in_a_folder(lay_out, zipped):
    files = {"submissions.zip": zipped({"studenta_1_2_test_heads.py": A}), "roster.csv": ""}
    assert read(lay_out(files))[1] == {"studenta": {"test_heads.py": A}}


@either
def test_moodle(lay_out, container):
    files = {
        unicodedata.normalize("NFD", "Student Á_7_assignsubmission_file_/test_heads.py"): A,
        "Student B_8_assignsubmission_file/test_heads.py": B,
        "Student B_8_assignsubmission_onlinetext/onlinetext.html": "hello",
        "Student B_9_assignsubmission_file_test_heads.py": A,
    }
    found, work = read(lay_out(files, container))
    assert work == {
        "Student Á": {"test_heads.py": A},
        "Student B_8": {"test_heads.py": B, "onlinetext.html": "hello"},
        "Student B_9": {"test_heads.py": A},
    }
    assert {s.person.moodle_id for s in found.submissions} == {"7", "8", "9"}


METADATA = """\
---
submission_1:
  :submitters:
  - :name: Student Á
    :sid: '007'
    :email: a@example.edu
  - :name: Student B
    :sid:
    :email: b@example.edu
  :created_at: &1 2026-03-01 23:30:00.000000000 -05:00
  :history:
  - :created_at: 2020-01-01 00:00:00.000000000 Z
    :results: !ruby/hash:Results {tests: [{name: x}]}
submission_2:
  :submitters:
  - :name: Student C
  :created_at: *1
"""


@either
def test_gradescope(lay_out, container):
    files = {"assignment_5/submission_metadata.yml": METADATA, "assignment_5/submission_1/test_heads.py": A}
    with open_class(lay_out(files, container), ["heads"]) as found:
        by_name = {s.name: s for s in found.submissions}
        assert by_name["Student Á"].person == Person("Student Á", student_id="007", email="a@example.edu")
        assert by_name["Student B"].person == Person("Student B", email="b@example.edu")
        assert {s.submitted for s in found.submissions} == {datetime(2026, 3, 2, 4, 30, tzinfo=UTC)}
        assert list(unpack(by_name["Student B"].folder, "heads").files.values()) == [A.encode()]
        with pytest.raises(Unopenable, match="has no such folder"):
            unpack(by_name["Student C"].folder, "heads")


def test_broken_gradescope_metadata_is_named(lay_out):
    with pytest.raises(UsageError, match=r"submission_metadata\.yml is not valid YAML"):
        read(lay_out({"submission_metadata.yml": "a: [", "submission_1/test_heads.py": A}))


@pytest.mark.parametrize(
    ("name", "encoding", "named"),
    [
        *((name, "cp437", None) for name in ("Étude é", "Übung ß", "año")),
        *((name, "cp850", None) for name in ("Student Á", "lição", "øvelse")),
        *((name, "cp1252", None) for name in ("Student café", "Prüfung", "año")),
        ("学生", "utf-8", None),
        ("学生", "utf-8", "cp866"),
        ("Студент", "cp866", "cp866"),
        ("学生", "gbk", "gbk"),
    ],
)
def test_zip_names_of_unstated_encoding(tmp_path, zipped, caplog, name, encoding, named):
    raw = name.encode(encoding)
    data = zipped({"#" * len(raw) + "/test_heads.py": A}).replace(b"#" * len(raw) + b"/", raw + b"/")
    (tmp_path / "class.zip").write_bytes(data)
    with using_encoding(named):
        assert list(read(tmp_path / "class.zip")[1]) == [name]
    assert ("class.zip: some names are not UTF-8" in caplog.text) == (encoding != "utf-8" and not named)


def test_a_zips_unicode_path_field_wins(lay_out):
    info, real = zipfile.ZipInfo("__/test_heads.py"), "学生/test_heads.py".encode()
    info.extra = struct.pack("<HHBL", 0x7075, 5 + len(real), 1, zlib.crc32(info.filename.encode())) + real
    assert list(read(lay_out({info: A}, "class.zip"))[1]) == ["学生"]


def test_names_that_collide_stay_apart(lay_out, zipped):
    files = {"Student/test_heads.py": A, "student/test_heads.py": B, "student.zip": zipped({"test_x.py": A})}
    assert read(lay_out(files, "class.zip"))[1] == {
        "Student": {"test_heads.py": A},
        "student (2)": {"test_heads.py": B},
        "student.zip": {"test_x.py": A},
    }


def test_file_stems_are_safe_and_distinct():
    names = ["a/b", "a_b", "a\\b", "..", "con", "-rf", "x" * 300, "x" * 301, "é" * 200, "a:b", "Student Á"]
    stems = [file_stem(name) for name in names]
    assert len(set(stems)) == len(names)
    assert not [
        s for s in stems if set(s) & set("/\\:") or s[0] in ".-" or len(s.encode()) > 200 or s == "con"
    ]
    assert stems[-1] == "Student Á"


def test_control_characters_never_reach_a_name(lay_out):
    assert list(read(lay_out({"a\x1b[2J\u202eb/test_heads.py": A}, "class.zip"))[1]) == ["a\ufffd[2J\ufffdb"]


def test_a_linked_submission_is_listed_but_not_followed(lay_out):
    root = lay_out({"student-01/test_heads.py": A})
    (root / "student-02").symlink_to(root / "student-01")
    with open_class(root, ["heads"]) as found, pytest.raises(Unopenable, match="links are not followed"):
        unpack(found.submissions[1].folder, "heads")


def test_the_output_folder_is_no_student(lay_out):
    root = lay_out({"student-01/test_heads.py": A, "out/grades.csv": ""})
    with open_class(root, ["heads"], frozenset({(root / "out").resolve()})) as found:
        assert [s.name for s in found.submissions] == ["student-01"]


@pytest.mark.parametrize(
    "files", [{}, {"test_heads.py": A, "helpers.py": ""}, {"heads.py": "", "tests/test_a.py": A}]
)
def test_what_is_no_class_is_refused(lay_out, files):
    with pytest.raises(UsageError, match=r"no submissions found.*headcheck check"):
        read(lay_out(files))


def test_a_missing_or_cut_zip_is_named(tmp_path, zipped):
    with pytest.raises(UsageError, match=r"class\.zip: no such folder or zip"):
        read(tmp_path / "class.zip")
    (tmp_path / "class.zip").write_bytes(zipped({"student-01/test_heads.py": A})[:-30])
    with pytest.raises(UsageError, match=r"class\.zip: it is not a zip, or is cut short"):
        read(tmp_path / "class.zip")


def test_damage_to_the_download_is_not_the_students_fault(lay_out):
    path = lay_out({zipfile.ZipInfo("student-01/test_heads.py"): A}, "class.zip")
    path.write_bytes(path.read_bytes().replace(b"assert 1", b"assert 0"))
    with pytest.raises(HarnessError, match="download it again"):
        read(path)


def test_the_limit_on_entries(lay_out, monkeypatch):
    monkeypatch.setattr(tree, "MAX_ARCHIVE_ENTRIES", 3)
    with pytest.raises(UsageError, match="limit of 3 entries"):
        read(lay_out({f"student-{n}/test_heads.py": A for n in range(4)}, "class.zip"))
