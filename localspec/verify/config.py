"""The options of a verification."""

from dataclasses import dataclass
from pathlib import Path

from localspec.config.setup import Setup
from localspec.errors import UsageError

CHECKS = "tools", "quant", "acceptance", "temperature"


@dataclass(frozen=True)
class VerifyConfig:
    """Each field corresponds to an option of `localspec verify`."""

    url: str
    setup: Setup | None = None
    """None if there is no local model."""
    quants: tuple[str, ...] = ()
    checks: tuple[str, ...] = ()
    endpoint_model: str | None = None
    reference_url: str | None = None
    reference_model: str | None = None
    cases_path: Path | None = None
    seed: int = 0
    timeout: float = 120
    retries: int = 3
    parallel: int = 1

    def __post_init__(self) -> None:
        for check in self.checks:
            if check not in CHECKS:
                raise UsageError(f"can't check {check!r}; choose {', '.join(CHECKS)}")
            if check in ("quant", "acceptance") and not self.setup:
                raise UsageError(f"the {check} check needs a local model; give it with -m")
        if self.quants and not self.setup:
            raise UsageError("--quants needs a local model; give it with -m")
        if (self.cases_path or self.reference_url) and not self.includes_check("tools"):
            raise UsageError("--requests and --reference-url are for the tools check")
        if self.reference_model and not self.reference_url:
            raise UsageError("--reference-model needs --reference-url")
        if not 0 < self.timeout <= 86400:
            raise UsageError(f"--timeout must be above 0 and at most 86400, not {self.timeout}")

    def includes_check(self, check: str) -> bool:
        default_checks = CHECKS if self.setup else ("tools", "temperature")
        return check in (self.checks or default_checks)

    @property
    def needs_quant_fit(self) -> bool:
        """The temperature check also needs the closest quant, to rank the tokens."""
        return bool(self.setup) and any(map(self.includes_check, CHECKS[1:]))
