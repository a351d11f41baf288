"""The Python interface: one function for each question, which returns the report."""

from headcheck.api.auditing import audit, tests
from headcheck.api.course import assignment, check, diff, draft, kit, mutate, start, verify
from headcheck.api.generated import gate, list_mutants, merge_shards
from headcheck.api.grading import PLATFORMS, bundle, grade
from headcheck.api.recipes import compare, finetune, policy_conform, policy_fit, policy_score, predict
from headcheck.properties.profiles import PROFILES
from headcheck.support.decoding import using_encoding
from headcheck.support.errors import HarnessError, HeadcheckError, UsageError
from headcheck.support.extras import need, need_whole_install
from headcheck.support.files import check_outputs
from headcheck.support.progress import Progress, StderrProgress
from headcheck.support.redaction import own_credentials as own_credentials
from headcheck.support.reporting import Report
from headcheck.support.reporting.markup import printable, without_commands

__all__ = [
    "PLATFORMS",
    "PROFILES",
    "HarnessError",
    "HeadcheckError",
    "Progress",
    "Report",
    "StderrProgress",
    "UsageError",
    "assignment",
    "audit",
    "bundle",
    "check",
    "check_outputs",
    "compare",
    "diff",
    "draft",
    "finetune",
    "gate",
    "grade",
    "kit",
    "list_mutants",
    "merge_shards",
    "mutate",
    "need",
    "need_whole_install",
    "policy_conform",
    "policy_fit",
    "policy_score",
    "predict",
    "printable",
    "start",
    "tests",
    "using_encoding",
    "verify",
    "without_commands",
]
