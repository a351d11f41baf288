"""What the judge tells a process: a byte on its channel, and a file that says what to run."""

import dataclasses
import pickle
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from headcheck.engine.model import CodeUnderTest, Environment, Job, Plan, ProbePlaces, Settings, Suite, Swap

RUN, NEW_PARENT, KILL = b"R", b"P", b"K"
READY = b"ready\n"  # an interpreter's answer, once it is fit for another run


@dataclass(frozen=True)
class Orders:
    """A job without any source, and without the limits, which differ between variants."""

    token: str  # begins each line that the run reports
    environment: Environment
    suite: Suite
    subject: CodeUnderTest
    settings: Settings
    plan: Plan
    compiled: dict[str, bytes]
    swap: Swap | None
    places: Mapping[str, ProbePlaces]
    may_start_early: bool  # nothing in the job bears on how pytest starts

    @classmethod
    def of(cls, job: Job) -> Self:
        plan, suite = job.plan, job.suite
        bears = suite.hooks_the_start if job.environment.native else suite.configures_pytest
        return cls(
            secrets.token_hex(8),
            job.environment,
            dataclasses.replace(suite, files={}),
            dataclasses.replace(job.subject, modules={}),
            job.settings,
            plan,
            dict(job.compiled),
            job.swap,
            job.places,
            not (bears or plan.explain),
        )

    def write(self, path: Path) -> None:
        path.write_bytes(pickle.dumps(self))

    @staticmethod
    def take(path: Path) -> "Orders":
        """Read the orders, and remove the file before any test can."""
        orders: Orders = pickle.loads(path.read_bytes())
        path.unlink()
        return orders
