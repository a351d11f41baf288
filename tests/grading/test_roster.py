import csv
import io
from datetime import UTC, datetime

import pytest

from headcheck.grading.overrides import Override, read_overrides
from headcheck.grading.people import Person, Submission
from headcheck.grading.roster import enrol, read_roster
from headcheck.grading.tables import parse_moment
from headcheck.grading.tree import Folder
from headcheck.support.decoding import using_encoding
from headcheck.support.errors import UsageError
from headcheck.support.reporting.spreadsheet import to_csv


def handed_in(name, called=None, late=False, submitted=None, **ids):
    return Submission(name, Person(called or name, **ids), Folder(name, list), late, submitted)


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "sheet.csv").write_bytes(text.encode(encoding))
        return tmp_path / "sheet.csv"

    return save


def test_canvas_gradebook_matches_by_id(saved):
    roster = read_roster(
        saved(
            "Student,ID,SIS User ID,SIS Login ID,Section,Heads (55)\n,,,,,Manual Posting\n"
            '    Points Possible,,,,,10\n"A, Student",11,s1,sa,Lab 1,\n"A, Student",12,s2,sb,Lab 2,\n'
            '"Student, Test",99,,x,Lab 1,\n'
        )
    )
    students, notes = enrol([handed_in("astudent", canvas_id="12")], roster)
    assert [(s.name, s.person.section, s.submission is None) for s in students] == [
        ("A, Student", "Lab 1", True),
        ("astudent", "Lab 2", False),
    ]
    assert notes == []


def test_moodle_worksheet_gives_ids_and_lateness(saved):
    text = (
        "Identifier,Full name,Email address,Status,Grade,Last modified (grade)\n"
        'Participant 7,Student Á,a@example.edu,Submitted for grading - 2 hours late,,"Monday, 2 March 2026"\n'
        "Participant 8,Student B,b@example.edu,No submission,,-\n"
    )
    students, _ = enrol([handed_in("Student A", moodle_id="7")], read_roster(saved(text)))
    assert [(s.person.moodle_id, s.late, s.entry.grade_modified) for s in students] == [
        ("7", True, "Monday, 2 March 2026"),
        ("8", False, ""),
    ]


@pytest.mark.parametrize(
    "folder", ["Student Á", "student_a", "astudent", "A, Student", "sa1", "007", "sa1@example.edu"]
)
def test_a_plain_folder_is_matched_by_any_handle(saved, folder):
    text = (
        "First name,Last name,Student ID,Email\nStudent,Á,007,sa1@example.edu\nStudent,B,8,sb@example.edu\n"
    )
    students, notes = enrol([handed_in(folder)], read_roster(saved(text)))
    assert ([s.person.student_id for s in students if s.submission], notes) == (["007"], [])


def test_two_of_one_name_are_never_guessed(saved):
    roster = read_roster(saved("name,id\nStudent A,1\nStudent A,2\n"))
    students, notes = enrol([handed_in("Student A")], roster)
    assert [(s.name, s.enrolled) for s in students] == [
        ("Student A", False),
        ("Student A_1", True),
        ("Student A_2", True),
    ]
    assert notes[0].startswith("Not matched to the roster: Student A.")
    roster = read_roster(saved("name,id,submission\nStudent A,1,\nStudent A,2,Student A\n"))
    assert [s.person.student_id for s in enrol([handed_in("Student A")], roster)[0] if s.submission] == ["2"]


def test_a_namesake_with_another_id_is_someone_else(saved):
    roster = read_roster(saved("name,canvas id\nStudent A,1\n"))
    students, _ = enrol([handed_in("studenta", canvas_id="2")], roster)
    assert [(s.person.canvas_id, s.enrolled) for s in students] == [("1", True), ("2", False)]


def test_lateness_and_extensions(saved):
    text = "name,due,submitted,late\na,,,\nb,2026-03-05,,\nc,,2026-03-01T12:00Z,\nd,,,no\ne,,,\n"
    after = datetime(2026, 3, 3, tzinfo=UTC)
    submissions = [handed_in(name, submitted=after) for name in "abcd"] + [handed_in("e", late=True)]
    students, notes = enrol(submissions, read_roster(saved(text)), parse_moment("2026-03-01T23:59Z"))
    assert [s.late for s in students] == [True, False, False, False, True]
    assert notes == ["No time of submission to compare with the due date: e."]


def test_a_due_date_lasts_all_day():
    assert (
        parse_moment("2026-03-01 23:59:59")
        < parse_moment("2026/3/1", day_ends=True)
        < parse_moment("2026-03-02")
    )


@pytest.mark.parametrize(
    ("words", "digits"),
    [
        ("Monday, 9 March 2026, 11:59 PM", "2026-03-09 23:59"),
        ("Monday, March 2, 2026, 12:00 AM", "2026-03-02 00:00"),
        ("1 Mar 2026 23:59 UTC", "2026-03-01T23:59Z"),
        ("1 Mar 2026 23:59 -0500", "2026-03-01T23:59-05:00"),
        ("9 March 2026", "2026-03-09"),
    ],
)
def test_a_date_in_words(words, digits):
    assert parse_moment(words, day_ends=True) == parse_moment(digits, day_ends=True)


@pytest.mark.parametrize("text", ["March 2026", "9 March", "9 March 26", "9 March 2026 11:00 CST", "Monday"])
def test_a_date_that_leaves_something_open_is_refused(text):
    with pytest.raises(ValueError, match="write the year first"):
        parse_moment(text)


def test_what_the_reader_assumes_or_skips_is_told(saved, caplog):
    sheet = saved("Section 2\nname,id\nСтудент А,1\n", "cp1251")
    read_roster(sheet)
    assumed, skipped = caplog.messages
    assert "sheet.csv: it is not UTF-8, so it was read as Windows-1252 (--encoding" in assumed
    assert skipped.endswith("left out as a title, a rule or the header again: line 1")
    caplog.clear()
    with using_encoding("cp1251"):
        students, _ = enrol([handed_in("Студент А")], read_roster(sheet))
        overrides = read_overrides(saved("submission,points\nСтудент А,3\n", "cp1251"), students)[0]
    assert (students[0].person.student_id, overrides) == ("1", {"Студент А": Override(3)})
    assert caplog.messages == [skipped]


STUDENTS = enrol(
    [
        handed_in("Student Á", email="a@example.edu"),
        handed_in("=b"),
        *(handed_in(f"c_{n}", "c") for n in (1, 2)),
    ],
    None,
)[0]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('submission,points,reason\nStudent Á,7.5,"ill, excused"\n', "utf-8"),
        ('submission,points,reason\r\nstudent á,7.5,"ill, excused"\r\n,,\r\n', "utf-8-sig"),
        ('```csv\nsubmission,points,reason\nStudent Á,7.5E+00,"ill, excused"\n```\n', "utf-8"),
        ("sep=;\nSubmission;Points;Reason\nStudent Á;7,5;ill, excused\n", "cp1252"),
        ("Overrides\n\n Reason \tPoints\tSubmission\t\nill, excused\t7.50\ta@example.edu\t\n", "utf-16"),
        ('submission, points, reason\n"Student A\u0301" , 7.5, "ill,\nexcused"', "utf-8"),
    ],
)
def test_overrides_as_people_save_them(saved, text, encoding):
    assert read_overrides(saved(text, encoding), STUDENTS)[0] == {
        "Student Á": Override(7.5, reason="ill, excused")
    }


def test_a_name_copied_from_grades_csv_is_found(saved):
    text = to_csv([["submission", "adjust", "passed"], ["=b", -1, True]])
    assert read_overrides(saved(text), STUDENTS)[0] == {"=b": Override(adjust=-1, passed=True)}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("Studnet Á,1,,", "line 2: nobody .* did you mean 'Student Á'"),
        ("c,1,,", "could be c_1, c_2"),
        ("c_1,1,,\nc_1,2,,", "line 3: a second override for c_1"),
        ("c_1,85%,,", "points is '85%': write a plain number"),
        ("c_1,nan,,", "write a plain number"),
        ('c_1,"1,500",,', "decimals or thousands"),
        ("c_1,7,5,,x", "more cells than the header"),
        ("c_1,7,5,", "points or adjust"),
        ("c_1,-1,,", "cannot be negative"),
        ("c_1,,,maybe", "write yes or no"),
        ("c_1,,,", "nothing to change"),
        ('c_1,1,,"yes\nc_2,1,,', "line 2: not valid CSV"),
    ],
)
def test_an_override_that_cannot_be_applied_is_an_error(saved, row, message):
    with pytest.raises(UsageError, match=message):
        read_overrides(saved(f"submission,points,adjust,passed\n{row}\n"), STUDENTS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\nb\n", "no header row found"),
        ("name\n", "no students"),
        ("name\na\na\n", "line 3: a is listed twice"),
        ("name,due\na,01/02/2026\n", "line 2: due is '01/02/2026': .* add --date-order"),
        ("name,id\na,1.23E+11\n", "a spreadsheet has rounded it"),
        ("name,email,Email\na,b,c\n", "two columns are headed email"),
        ("PK\x03\x04", "save it as CSV"),
    ],
)
def test_a_bad_roster_names_its_fault(saved, text, message):
    with pytest.raises(UsageError, match=rf"sheet\.csv.*{message}"):
        read_roster(saved(text))


@pytest.mark.parametrize(
    ("cells", "order", "days"),
    [
        (["3/25/2026 20:10:00"], None, ["03-25 20:10"]),
        (["25.03.2026, 8:10 PM", "4.3.2026"], None, ["03-25 20:10", "03-04 00:00"]),
        (["3/25/2026", "4/3/26"], None, ["03-25 00:00", "04-03 00:00"]),
        (["4/4/2026"], None, ["04-04 00:00"]),
        (["4/3/2026"], "dmy", ["03-04 00:00"]),
        (["3/25/2026", "25/3/2026", "4/3/2026"], None, "line 4: .* add --date-order"),
        (["25/3/26"], None, "add --date-order"),
        (["3/25/2026"], "dmy", "no such day in the order dmy"),
    ],
)
def test_a_date_with_slashes_is_read_where_it_has_one_reading(saved, cells, order, days):
    path = saved("name;submitted\n" + "".join(f"s{n};{cell}\n" for n, cell in enumerate(cells)))
    if isinstance(days, str):
        with pytest.raises(UsageError, match=days):
            read_roster(path, order)
    else:
        assert [f"{entry.submitted:%m-%d %H:%M}" for entry in read_roster(path, order)] == days


def test_a_status_means_late_only_in_a_moodle_worksheet(saved, caplog):
    (entry,) = read_roster(saved("name,status,days over\na,Enrolled (late add),3\n"))
    assert entry.late is None and "not read: days over" in caplog.text


def test_no_cell_is_a_formula():
    (cells,) = csv.reader(
        io.StringIO(to_csv([["=1+1", "+a", "-a", "@a", " =a", "a;=b", "a\r=b", "a-b", -1.5, None]]))
    )
    assert cells == ["'=1+1", "'+a", "'-a", "'@a", "' =a", "a;'=b", "a\ufffd=b", "a-b", "-1.5", ""]
