"""The results of one check, and of all checks on a model directory."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from serve.base.console import log
from serve.base.errors import LowsightError

Status = Literal["passed", "unclear", "failed"]
STATUSES_WORST_FIRST: tuple[Status, ...] = ("failed", "unclear", "passed")


@dataclass(frozen=True)
class CheckResult:
    """The result of one check. `status` is "unclear" if the measurements are inconclusive."""

    status: Status
    summary: str
    figures: dict[str, Any] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @property
    def failed(self) -> bool:
        return self.status == "failed"

    def to_json(self) -> dict[str, Any]:
        """Convert to this check's entry in verify.json."""
        passed = None if self.status == "unclear" else self.passed
        return {"passed": passed, "status": self.status, "summary": self.summary, **self.figures}


@dataclass(frozen=True)
class Verification:
    """The results of all checks by name, with the runtimes and machine used. It is stored as verify.json."""

    checks: dict[str, CheckResult]
    runtimes: list[str]
    machine: dict[str, Any]
    choices: dict[str, Any] = field(default_factory=dict)
    """The automatically selected precisions and input size, with the reasons."""

    @property
    def status(self) -> Status:
        """The worst status of all checks."""
        return min((check.status for check in self.checks.values()), key=STATUSES_WORST_FIRST.index)

    @property
    def usable(self) -> bool:
        """True if no check failed. An unclear check does not prevent use."""
        return self.status != "failed"

    def to_json(self) -> dict[str, Any]:
        """Convert to the contents of verify.json."""
        checks = {name: check.to_json() for name, check in self.checks.items()}
        environment = {"runtimes": self.runtimes, "machine": self.machine}
        choices = {"choices": self.choices} if self.choices else {}
        return {"passed": self.usable, "status": self.status, **checks, **environment, **choices}

    def require_usable(self, advice: str) -> None:
        """Raise an error that names each failed check and ends with `advice`."""
        failures = [f"The {name} check failed: {check.summary}." for name, check in self.checks.items() if check.failed]
        if failures:
            raise LowsightError("\n".join([*failures, advice]))


def merge_results(results: Mapping[str, CheckResult], key: str, prefix: str = "") -> CheckResult:
    """Return the worst of one check's `results` on several files or runtimes, with all of them in `figures[key]`."""
    name, worst = min(results.items(), key=lambda item: STATUSES_WORST_FIRST.index(item[1].status))
    entries = {name: result.to_json() for name, result in results.items()}
    return CheckResult(worst.status, f"{prefix}{name}: {worst.summary}", {**worst.figures, key: entries})


def log_check_result(name: str, result: CheckResult) -> CheckResult:
    """Log `result` and return it. An unclear result is logged as a warning."""
    if result.status == "unclear":
        log.warning("The %s check is unclear: %s.", name, result.summary)
    else:
        log.info("%-12s %s  %s", name, "passed" if result.passed else "FAILED", result.summary)
    return result
