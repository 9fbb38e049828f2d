"""What a run saw, as it is stored. Scoring, the tables and the chart need nothing else."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

# The two faults that the chart singles out.
FROZEN_RANK, SPINNING_RANK = "frozen-rank", "spinning-rank"
NAN, NONSENSE, NONSENSE_ENGINE, SLOW = "nan", "nonsense", "nonsense-engine", "slow"


class Alert(BaseModel):
    at: float  # in a trial: seconds after the fault, or after the healthy work began
    ranks: list[int] = []
    cause: str | None = None


class Trial(BaseModel):
    name: str
    title: str
    hung: bool  # or broken in another way that calls for a restart
    rank: int | None = None  # the one at fault
    seconds: float  # for which it was watched
    alerts: dict[str, list[Alert]]  # by watcher, oldest first
    is_cut_short: bool = False  # so a peer that was silent may yet have fired
    longest_wait: float = 0  # of a client for its answer, up to our verdict
    warnings: list[Alert] = []  # ours, which kill nothing; `cause` is the warning's name


class Outage(BaseModel):
    verdict: float  # seconds after the fault, like the next two
    relaunch: float
    next_token: float

    @property
    def own_start(self) -> float:
        return self.next_token - self.relaunch


class Results(BaseModel):
    format: Literal[1] = 1
    real: bool
    date: str
    machine: str
    versions: dict[str, str]
    horizon: float
    watchers: dict[str, str]  # name -> settings
    trials: list[Trial] = []
    outage: Outage | None = None
    real_only: list[str] = []  # asked for, but beyond the simulator
    simulator_only: list[str] = []  # faults that cannot be planted in real vLLM
    broken: dict[str, str] = {}  # scenario -> why it has no result

    def trial(self, name: str) -> Trial | None:
        return next((trial for trial in self.trials if trial.name == name), None)

    @property
    def hung(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.hung]

    @property
    def healthy(self) -> list[Trial]:
        return [trial for trial in self.trials if not trial.hung]

    @property
    def subject(self) -> str:
        return f"vLLM {self.versions['vLLM']}" if self.real else "the simulator"


def load(path: Path) -> Results:
    return Results.model_validate_json(path.read_bytes())


def save(results: Results, path: Path) -> None:
    draft = path.with_suffix(".tmp")
    draft.write_text(results.model_dump_json(indent=1) + "\n")
    draft.replace(path)
