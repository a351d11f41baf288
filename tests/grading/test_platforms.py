"""Canvas's and Moodle's downloads with their rosters: who gets which work, and what is written back."""

import pytest

from headcheck.course.marks import Marks
from headcheck.course.points import Points
from headcheck.grading.gradebook import moodle_csv
from headcheck.grading.intake import open_class
from headcheck.grading.notices import class_notes
from headcheck.grading.overrides import Override, read_overrides
from headcheck.grading.roster import enrol, read_roster
from headcheck.grading.rows import GradeRow
from headcheck.grading.store import Store

CANVAS = """\
Student,ID,SIS User ID,SIS Login ID,Section,Heads (7)
    Points Possible,,,,,10.00
"Alpha, Student",211,s1,sa,Lab,
"Beta, Student",212,s2,sb,Lab,
"Gamma, Student",213,s3,sc,Lab,
"""
MOODLE = """\
Identifier,Full name,Email address,Status,Group,Grade,Maximum grade,Last modified (grade)
Participant 31,Student Alpha,a@example.edu,Submitted,Owls,,10.00,-
Participant 32,Student Beta,b@example.edu,Submitted,Red_Foxes,,10.00,-
Participant 33,Student Gamma,c@example.edu,Submitted,Owls,,10.00,-
Participant 34,Student Delta,d@example.edu,No submission,Bears,,10.00,-
"""


@pytest.fixture
def enrolled(lay_out, tmp_path):
    """The students of a download with these files, by name; and the notes."""

    def read(files, roster=None):
        (tmp_path / "roster.csv").write_text(roster or "", "utf-8")
        entries = read_roster(tmp_path / "roster.csv") if roster else None
        ids = {entry.person.canvas_id for entry in entries or ()}
        with open_class(lay_out(dict.fromkeys(files, "")), ["heads"], canvas_ids=ids) as found:
            students, notes = enrol(found.submissions, entries)
        return {student.name: student for student in students}, notes

    return read


def work_of(students):
    """Whose work each student gets. None is a 0, and "?" a blank."""
    return {
        name: student.submission.name if student.submission else "?" if student.unaccounted else None
        for name, student in students.items()
    }


def rows(students, points=6):
    return [GradeRow(student, "graded", Marks(tests=points)) for student in students.values()]


def test_an_unknown_canvas_teammate_is_blank(enrolled):
    students, [note] = enrolled(["nightowls_211_800_heads.py"], CANVAS)
    assert work_of(students) == {"nightowls": "nightowls", "Beta, Student": "?", "Gamma, Student": "?"}
    assert "perhaps a group's: nightowls" in note


@pytest.mark.parametrize("name", ["alphastudent", "alphastudentmiddle"])
def test_beside_individual_canvas_work_a_missing_student_has_a_zero(enrolled, name):
    students, notes = enrolled([f"{name}_211_800_heads.py"], CANVAS)
    assert (work_of(students)["Beta, Student"], notes) == (None, [])


def test_a_group_column_gives_each_canvas_teammate_the_work(enrolled):
    roster = "name,canvas_user_id,group_name\nStudent A,211,Night Owls\n"
    roster += "Student B,212,Night Owls\nStudent C,213,X\n"
    students, notes = enrolled(["nightowls_LATE_211_800_heads.py"], roster)
    assert (work_of(students), notes) == (
        {"Student A": "nightowls", "Student B": "nightowls", "Student C": None},
        [],
    )
    assert [(s.person.canvas_id, s.late) for s in students.values()] == [
        ("211", True),
        ("212", True),
        ("213", False),
    ]


@pytest.mark.parametrize(
    ("file", "roster", "name", "user", "inside"),
    [
        ("team_2_211_800_heads.py", None, "team_2", "211", "heads.py"),
        ("pair_12_5211_90800_heads.py", None, "pair_12", "5211", "heads.py"),
        ("lab_101_211_800_heads.py", CANVAS, "lab_101", "211", "heads.py"),
        ("team_2_LATE_211_800_heads.py", None, "team_2", "211", "heads.py"),
        ("alphastudent_211_800_2026_heads.py", None, "alphastudent", "211", "2026_heads.py"),
        ("team_211_800_2026_heads.py", CANVAS, "team", "211", "2026_heads.py"),
    ],
)
def test_a_number_in_a_canvas_name_is_not_the_user(enrolled, file, roster, name, user, inside):
    submission = enrolled([file], roster)[0][name].submission
    assert (submission.person.canvas_id, submission.folder.children()[0].name) == (user, inside)


def test_anonymous_canvas_work_is_one_submission_each_and_goes_to_nobody(enrolled, tmp_path):
    files = ["anon_q7Zk2_80_heads.py", "anon_q7Zk2_81_test_heads.py", "LATE_anon_00211_82_heads.py"]
    students, _ = enrolled(files, CANVAS)
    handed_in = {name: s for name, s in students.items() if s.submission}
    assert {
        name: (len(s.submission.folder.children()), s.late, s.person.tag) for name, s in handed_in.items()
    } == {
        "anon_q7Zk2": (2, False, ""),
        "anon_00211": (1, True, ""),
    }
    assert work_of(students)["Alpha, Student"] == "?"
    assert (
        "anonymous grading" in class_notes(rows(handed_in), "canvas", Points(), "heads", Store(tmp_path))[0]
    )


def test_a_canvas_gradebook_with_split_names(enrolled):
    roster = "LastName,FirstName,ID,Section,Heads (7)\n,,,,Manual Posting\n  Points Possible,,,,10\n"
    students, notes = enrolled(
        ["alphastudent_211_8_heads.py"], roster + "Alpha,Student,211,Lab,\nStudent,Test,9,Lab,\n"
    )
    [person] = [student.person for student in students.values()]
    assert (person.name, person.canvas_id, person.student_id, notes) == ("Student Alpha", "211", "", [])


GROUPS = ["Owls_32_assignsubmission_file/heads.py", "Red Foxes_33_assignsubmission_file_/heads.py"]


def test_moodle_groups_go_to_their_members_whatever_their_numbers(enrolled):
    students, notes = enrolled(GROUPS, MOODLE)
    assert work_of(students) == {
        "Student Alpha": "Owls",
        "Student Beta": "Red Foxes",
        "Student Gamma": "Owls",
        "Student Delta": None,
    }
    assert ([s.person.moodle_id for s in students.values()], notes) == (["31", "32", "34", "33"], [])


def test_an_override_for_a_group_counts_for_each_member_without_their_own(enrolled, tmp_path):
    (tmp_path / "o.csv").write_text("submission,points\nStudent Gamma,1\nOwls,2\n")
    overrides = read_overrides(tmp_path / "o.csv", list(enrolled(GROUPS, MOODLE)[0].values()))[0]
    assert overrides == {"Student Alpha": Override(2), "Student Gamma": Override(1)}


@pytest.mark.parametrize(
    ("folder", "roster"),
    [
        ("Owls_32", MOODLE.replace("Group", "Tutor").replace("Owls", "x")),
        ("Team 4_32", None),
        ("Team 4_77", MOODLE),
    ],
)
def test_a_moodle_groups_number_is_never_imported_as_a_participant(enrolled, folder, roster):
    students, notes = enrolled([f"{folder}_assignsubmission_file/heads.py"], roster)
    handed_in = {name: student for name, student in students.items() if student.submission}
    assert moodle_csv(rows(handed_in)).splitlines()[1] == f",{folder[:-3]},,6,"
    assert None not in work_of(students).values() and "may be a group's" in notes[-1]


@pytest.mark.parametrize("name", ["Student Alpha", "Alpha Student", "Owls-Student Alpha", "Participant"])
def test_a_moodle_participant_is_matched_however_the_folder_names_them(enrolled, name):
    students, notes = enrolled([f"{name}_31_assignsubmission_file/heads.py"], MOODLE)
    assert (students[name].person.email, notes) == ("a@example.edu", [])


def test_a_moodle_extension_is_not_late(enrolled):
    roster = "Identifier,Full name,Status,Due date,Grade,Last modified (submission),Last modified (grade)\n"
    roster += "Participant 1,A a,Submitted - Extension granted until 12 March,9 March 2026,,10 March 2026,-"
    assert not enrolled(["A a_1_assignsubmission_file/heads.py"], roster)[0]["A a"].late


def test_moodle_due_dates_decide_lateness(enrolled):
    due = '"Monday, 9 March 2026, 11:59 PM"'
    roster = f"""Identifier,Full name,Due date,Grade,Last modified (submission),Last modified (grade)
Participant 1,A a,{due},,"Monday, 9 March 2026, 4:02 PM",-
Participant 2,B b,{due},,"Tuesday, 10 March 2026, 12:01 AM",-
Participant 3,C c,{due},,-,-
"""
    students, notes = enrolled(
        [f"{name}_assignsubmission_file/heads.py" for name in ("A a_1", "B b_2")], roster
    )
    assert ([student.late for student in students.values()], notes) == ([False, True, False], [])


@pytest.mark.parametrize(
    ("header", "prefix", "status", "late"),
    [
        (
            "ID,Vollständiger Name,E-Mail-Adresse,Status,Gruppe,Bewertung,Bestwertung,"
            "Zuletzt geändert (Abgabe),Zuletzt geändert (Bewertung)",
            "Teilnehmer/in",
            "Zur Bewertung abgegeben - 2 Stunden zu spät",
            True,
        ),
        (
            "Identifiant,Nom complet,Adresse de courriel,Statut,Groupe,Note,Note maximale,"
            "Dernière modification (travail remis),Dernière modification (note)",
            "Participant",
            "Remis",
            False,
        ),
        ("番号,氏名,メール,状態,班,評点,最大評点,更新 (提出),更新 (評定)", "参加者", "提出済み", False),
    ],
)
def test_a_moodle_worksheet_is_answered_in_its_own_language(enrolled, header, prefix, status, late):
    lines = [
        f'{prefix}3{n},Student {n},s{n}@example.edu,{status},Owls,,"10,00","Mo, 9. März 2026",-'
        for n in (1, 2)
    ]
    students, notes = enrolled(GROUPS[:1], "\n".join([header, *lines]))
    assert (work_of(students), notes) == ({"Student 1": "Owls", "Student 2": "Owls"}, [])
    assert students["Student 1"].late == late
    words = header.split(",")
    assert moodle_csv(rows(students)).splitlines()[:2] == [
        ",".join([*words[:3], words[5], words[8]]),
        f"{prefix}31,Student 1,s1@example.edu,6,",
    ]


def test_a_regrade_that_moodle_would_skip_is_told(enrolled, tmp_path):
    def notes(roster, points, most=10):
        students = rows(enrolled(GROUPS, roster)[0], points)
        found = class_notes(students, "moodle", Points(most), "heads", Store(tmp_path))
        (tmp_path / "moodle.csv").write_text(moodle_csv(students), "utf-8")
        return found

    assert notes(MOODLE, 6) == notes(MOODLE, 6) == []
    assert "changes the grade of Participant 31, " in notes(MOODLE, 7)[0]
    fresh = MOODLE.replace(",-", ',"Monday, 9 March 2026, 4:02 PM"')
    assert notes(fresh, 8) == []
    assert "Moodle's maximum is 10 and the assignment's 100" in notes(fresh, 8, most=100)[0]
