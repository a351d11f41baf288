"""The course platforms for which a bundle can be made."""

from dataclasses import dataclass

SETTINGS = "bundle.json"

_BESIDE = '$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)'


@dataclass(frozen=True)
class Platform:
    """What a platform allows, and where it keeps things."""

    title: str
    next_step: str  # for the instructor
    seconds: int  # the time limit, unless another is chosen
    most_seconds: int  # the longest that it allows
    jobs: int  # the most runs at a time that its memory has room for
    private: bool  # whether students are kept from the bundle's files and the grader's log
    programs: str  # where the scripts and headcheck go in the bundle
    data: str  # where the settings and the assignment go
    shell: dict[str, str]  # where things are on the platform, as the scripts say it


PLATFORMS = {
    "gradescope": Platform(
        title="Gradescope",
        next_step="Upload it under Configure Autograder.",
        seconds=600,
        most_seconds=40 * 60,
        jobs=1,
        private=True,
        programs="",
        data="",
        shell={
            "HOME": "/opt/headcheck",
            # Gradescope runs a copy of run_autograder, from the folder above.
            "HERE": "$root/autograder/source",
            "SETTINGS": f'"$here/{SETTINGS}"',
            "SUBMISSION": '"$root/autograder/submission"',
            "RESULTS": "$root/autograder/results/results.json",
        },
    ),
    "classroom50": Platform(
        title="Classroom 50",
        next_step="Commit it as CLASSROOM/autograders/ASSIGNMENT/ in your classroom50 repository, which "
        "publishes it. Students can read all that is in it.",
        seconds=600,
        most_seconds=15 * 60,
        jobs=2,
        private=False,
        programs="",
        data="",
        shell={
            "HOME": "${RUNNER_TEMP:-/tmp}/headcheck",
            "HERE": _BESIDE,
            "SETTINGS": f'"$here/{SETTINGS}"',
            "SUBMISSION": '"$PWD"',
            "RESULTS": "${HEADCHECK_RESULTS:?}",
        },
    ),
    "prairielearn": Platform(
        title="PrairieLearn",
        next_step="Build and push its image folder as {image}; copy its question folder into the course.",
        seconds=120,
        most_seconds=10 * 60,
        jobs=2,
        private=True,
        programs="image/",
        data="question/tests/",
        shell={
            "HOME": "/opt/headcheck",
            "HERE": _BESIDE,
            "SETTINGS": f'"$root/grade/tests/{SETTINGS}"',
            "SUBMISSION": '"$root/grade/student"',
            "RESULTS": "$root/grade/results/results.json",
        },
    ),
}
