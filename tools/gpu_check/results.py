"""What the check runs, and what it has found so far."""

from dataclasses import dataclass, field

NOT_RUN = "not run"
RUNNING = "running"
HARMLESS = ("passed", "skipped", "unconfirmed and untrue")


@dataclass(frozen=True)
class Result:
    outcome: str = NOT_RUN
    reason: str = ""
    stacks: str = ""


@dataclass
class Step:
    name: str
    arguments: list[str]  # Python's, or for a suite pytest's
    paths: list[str] = field(default_factory=list)  # a suite's test files and folders
    share: float = 1  # the most that it may take of the time that is left
    result: Result = Result()
    seconds: float = 0
    # By file and name. Names in parentheses stand for a file's collection and its process's exit.
    tests: dict[tuple[str, str], Result] = field(default_factory=dict)
