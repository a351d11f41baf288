"""What a check of your own is declared with. Importing this imports torch."""

from headcheck.auditing.check import Fault, Finding, Inapplicable, Skip, check
from headcheck.auditing.subjects.functions import Function
from headcheck.support.invariances import Relation

__all__ = ["Fault", "Finding", "Function", "Inapplicable", "Relation", "Skip", "check"]
