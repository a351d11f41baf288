import io
import os
import random
import stat
import tarfile
import zipfile

import pytest

from headcheck.course.handin.draft import HandedIn, write_files
from headcheck.course.handin.names import name_tests, tell_namesakes_apart
from headcheck.grading import tree
from headcheck.grading import unpack as limits
from headcheck.grading.unpack import Unopenable, Unpacked, unpack

OLD, NEW, OTHER = "def test_a(): assert 1\n", "def test_a(): assert 2\n", "def test_b(): assert 3\n"


@pytest.fixture
def work(lay_out):
    """The files unpacked, and then named for pytest as every check names them."""

    def read(files):
        found = unpack(tree.disk_folder(lay_out(files)), "heads")
        draft = HandedIn(found.files, "heads", notes=found.notes)
        name_tests(draft)
        tell_namesakes_apart(draft)
        return Unpacked(draft.files, draft.told(), found.incomplete or bool(draft.doubts))

    return read


def texts(found):
    return {str(path): data.decode() for path, data in found.files.items()}


@pytest.mark.parametrize(
    "name",
    [
        *(
            "test_heads-1.py",
            "test_heads (1).py",
            "test_heads(2).py",
            "test_heads-1 (1).py",
            "test_heads 2.py",
        ),
        *(
            "test_heads copy.py",
            "test_heads - Copy.py",
            "test_heads.py.txt",
            "test_heads.PY",
            "test_heads.py.py",
        ),
        *("Test_Heads.py", "test heads.py", "test-heads.py"),
    ],
)
def test_a_changed_name_is_restored(work, name):
    found = work({name: NEW})
    assert texts(found) == {"test_heads.py": NEW}


@pytest.mark.parametrize("name", ["heads-2.py", "Heads.py", "HEADS (1).PY", "heads.py.txt"])
def test_their_module_is_found(work, name):
    assert texts(work({name: "mine"})) == {"heads.py": "mine"}


@pytest.mark.parametrize(
    ("older", "later"),
    [
        ("test_heads.py", "test_heads-1.py"),
        ("test_heads-9.py", "test_heads-10.py"),
        ("test_x.py", "test_x (1).py"),
        ("test_x copy.py", "test_x.py"),
    ],
)
def test_only_the_latest_version_counts(work, older, later):
    found = work({older: OLD, later: NEW})
    assert list(texts(found).values()) == [NEW]
    assert f"{older} was left out: {later} is a later version." in found.notes


def test_numbered_parts_are_not_versions(work):
    files = {"test_part-1.py": OLD, "test_part-2.py": OTHER}
    assert texts(work(files)) == files


def test_only_the_latest_archive_counts(work, zipped):
    found = work({"hw.zip": zipped({"test_old.py": OLD}), "hw-1.zip": zipped({"test_new.py": NEW})})
    assert texts(found) == {"test_new.py": NEW}
    assert found.notes == ["hw.zip was left out: hw-1.zip is a later version."]


def test_helpers_and_data_get_back_the_names_that_the_tests_use(work):
    suite = "import helpers\ndef test_a(): open('cases.json'), open('fold-1.csv')\n"
    files = {
        "test_heads-1.py": suite,
        "helpers-1.py": "",
        "conftest-3.py": "",
        "cases-1.json": "1",
        "fold-1.csv": "",
    }
    names = {"test_heads.py", "helpers.py", "conftest.py", "cases.json", "cases-1.json", "fold-1.csv"}
    assert set(texts(work(files))) == names


@pytest.mark.parametrize(
    ("name", "graded"),
    [
        ("tests.py", "test_tests.py"),
        ("Mes éssais.py", "test_mes_essais.py"),
        ("test_v1.2.py", "test_v1_2.py"),
    ],
)
def test_tests_that_pytest_would_pass_over(work, name, graded):
    assert [str(path) for path in work({name: NEW.encode("utf-16")}).files] == [graded]


def test_a_helper_or_scratch_file_beside_real_tests_keeps_its_name(work):
    files = {"test_heads.py": "import testing_tools\n" + NEW, "testing_tools.py": OLD, "scratch.py": OLD}
    found = work(files)
    assert texts(found) == files
    assert found.notes == ["scratch.py has tests that were not run: its name does not begin with test_."]


def test_renaming_never_replaces_a_file(work):
    assert sorted(texts(work({"test_a.py": OLD, "Test A.py": OTHER})).values()) == [OLD, OTHER]


def test_namesakes_and_build_folders(work):
    files = {
        "test_a.py": NEW,
        "old/test_a.py": OLD,
        "heads.py": "new",
        "old/heads.py": "old",
        "build/test_a.py": OLD,
    }
    found = work(files)
    assert texts(found) == {"test_a.py": NEW, "old/test_a_4.py": OLD, "heads.py": "new"}
    assert [note.split()[0] for note in found.notes] == ["old/heads.py", "build", "old/test_a.py"]
    assert found.incomplete


def test_a_folder_that_the_tests_import_is_kept(work):
    files = {"hw/tests/test_a.py": "from tests.tools import x\n" + NEW, "hw/tests/tools.py": ""}
    assert set(texts(work(files))) == {"tests/test_a.py", "tests/tools.py"}


@pytest.mark.parametrize("environment", ["venv/", "my env/", ""])
def test_an_environment_is_ignored_and_work_beside_it_is_kept(work, environment):
    parts = ("pyvenv.cfg", "bin/activate_this.py", "lib/python3.11/test_theirs.py")
    found = work({"test_heads.py": NEW, ".git/config": "", **{environment + part: OLD for part in parts}})
    assert texts(found) == {"test_heads.py": NEW}
    assert not found.notes and not found.incomplete


def test_the_digest_follows_the_work_and_not_its_wrapping(lay_out, zipped):
    def digest(name, files):
        return unpack(tree.disk_folder(lay_out(files, name)), "heads").digest

    plain = digest("a", {"test_heads.py": NEW})
    assert digest("b", {"hw.zip": zipped({"hw/test_heads-1.py": NEW, "hw/.DS_Store": ""})}) == plain
    assert digest("c", {"test_heads.py": OLD}) != plain
    assert digest("d", {"test_other.py": NEW}) != plain


def test_tar_archives(work):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        info, link = tarfile.TarInfo("./hw/test_heads.py"), tarfile.TarInfo("./hw/heads.py")
        info.size, link.type, link.linkname = len(NEW), tarfile.SYMTYPE, "test_heads.py"
        archive.addfile(info, io.BytesIO(NEW.encode()))
        archive.addfile(link)
    found = work({"hw.tar.gz": buffer.getvalue()})
    assert texts(found) == {"test_heads.py": NEW}
    assert found.notes == ["hw/hw/heads.py was left out: links are not followed."]


def test_nothing_is_written_outside(work, zipped, tmp_path):
    link = zipfile.ZipInfo("link")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    escapes = ["../up.py", "a/../../up.py", "..\\up.py", f"{tmp_path}/absolute.py", "C:\\drive.py"]
    files = {"test_heads.py": NEW, link: str(tmp_path), "link/through.py": "", **dict.fromkeys(escapes, "")}
    found = work({"hw.zip": zipped(files)})
    write_files(found.files, tmp_path / "deep" / "out")
    written = {str(p.relative_to(tmp_path)) for p in tmp_path.rglob("*.py")}
    assert written == {"deep/out/test_heads.py", "deep/out/link/through.py"}
    assert sum("leads outside" in note for note in found.notes) == len(escapes) - 1  # two are one path
    assert found.incomplete


def test_links_and_pipes_on_disk_are_left_out(lay_out, tmp_path):
    root = lay_out({"test_heads.py": NEW})
    (tmp_path / "private.py").write_text("private")
    (root / "heads.py").symlink_to(tmp_path / "private.py")
    (root / "loop").symlink_to(root)
    os.mkfifo(root / "pipe.py")
    found = unpack(tree.disk_folder(root), "heads")
    assert texts(found) == {"test_heads.py": NEW}
    assert [note.split()[0] for note in found.notes] == ["heads.py", "loop", "pipe.py"]


def test_a_file_and_a_folder_of_one_name_can_both_be_written(work, zipped, tmp_path):
    found = work({"hw.zip": zipped({"a": "1", "a/b.txt": "2", "x" * 300: "3", "test_heads.py": NEW})})
    write_files(found.files, tmp_path / "out")
    assert sorted(p.read_text() for p in (tmp_path / "out").rglob("*") if p.is_file()) == ["1", "2", NEW]
    assert found.notes[0].endswith("its name is too long.")


def test_one_large_file_is_left_out_unread(work, zipped):
    found = work({"hw.zip": zipped({"test_heads.py": NEW, "model.bin": bytes(limits.MAX_FILE_BYTES + 1)})})
    assert texts(found) == {"test_heads.py": NEW}
    assert found.notes == ["hw/model.bin was left out: it is larger than the limit of 8 MiB."]


def test_limits(lay_out, zipped, monkeypatch):
    nested = zipped({"test_heads.py": NEW})
    for _ in range(limits.MAX_ARCHIVE_DEPTH):
        nested = zipped({"again.zip": nested})
    cases = {
        "limit of 32 MiB": {"hw.zip": zipped({f"{n}.bin": bytes(7 * 2**20) for n in range(5)})},
        "limit of 1,000 files": {"hw.zip": zipped({f"{n}.txt": "" for n in range(1001)})},
        "limit of 20 archives": {f"part{n}.zip": zipped({}) for n in range(21)},
        "3 deep at most": {"hw.zip": nested},
        "20 folders deep": {"hw.zip": zipped({"a/" * 2000 + "test_heads.py": NEW})},
        "cut short": {"hw.zip": nested[:50]},
        "only zip, tar": {"hw.rar": "Rar!"},
    }
    for number, (message, files) in enumerate(cases.items()):
        with pytest.raises(Unopenable, match=message):
            unpack(tree.disk_folder(lay_out(files, str(number))), "heads")
    monkeypatch.setattr(tree, "MAX_ARCHIVE_BYTES", 100)
    with pytest.raises(Unopenable, match="larger than the limit"):
        unpack(tree.disk_folder(lay_out({"hw.zip": nested}, "large")), "heads")


def test_a_damaged_archive_is_refused_or_read_but_never_crashes(zipped):
    whole, rng = zipped({"hw/test_heads.py": NEW * 20, "hw/é.py": OLD}), random.Random(0)
    refused = 0
    for _ in range(1500):
        data = bytearray(whole)
        for _ in range(2):
            data[rng.randrange(len(data))] = rng.randrange(256)
        file = tree.File("hw.zip", len(data), lambda data=data: io.BytesIO(data))
        try:
            assert set(unpack(tree.Folder("", lambda f=file: [f]), "heads").files.values()) <= {
                (NEW * 20).encode(),
                OLD.encode(),
                b"",
            }
        except Unopenable:
            refused += 1
    assert refused > 300
