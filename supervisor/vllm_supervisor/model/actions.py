"""Everything that the core can ask for. Results come back as observations."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.diagnosis import CoreCause
from vllm_supervisor.model.history import History, NotifiedOutage
from vllm_supervisor.model.incident import Incident, Recording
from vllm_supervisor.model.launch import Launch
from vllm_supervisor.model.states import Ending, HookEvent

MessageKind = Literal["opening", "reminder", "final", "closing", "stopping"]


@dataclass(frozen=True)
class StartServer:
    """Answered by Launched or LaunchFailed, or by StoppedExternally if an operator steps in."""

    launch: Launch


@dataclass(frozen=True)
class AttachServer:
    """Follow the server that was Discovered, and change nothing. Answered by Launched."""

    launch: Launch


@dataclass(frozen=True)
class StopServer:
    """Send `signal`, then SIGKILL after `grace` seconds. Answered by ServerStopped."""

    signal: int
    grace: float
    # No relaunch is near. So a container's restart policy must not bring it back, and it is to
    # be left with this launch, for whoever starts it.
    leave_as: Launch | None = None


@dataclass(frozen=True)
class RestoreOriginal:
    """Put the user's own container back, without starting it. Answered by ServerStopped."""


@dataclass(frozen=True)
class SampleProcesses:
    """Answered by ProcessesSampled."""

    outsiders: tuple[int, ...] = ()  # Ray's workers: they are read too, but are not ours to touch


@dataclass(frozen=True)
class SampleStacks:
    """Answered by StacksSampled."""

    pids: tuple[int, ...]


@dataclass(frozen=True)
class SampleGpus:
    """Answered by GpusSampled."""


@dataclass(frozen=True)
class Scrape:
    """Answered by Scraped, or by ScrapeSkipped if it is optional and no client is connected."""

    is_optional: bool = False


@dataclass(frozen=True)
class CheckPaused:
    """Ask vLLM whether it is paused or asleep. Answered by PauseChecked."""


@dataclass(frozen=True)
class SendCanary:
    """Answered by CanaryReturned. `pin` is the engine's place among several."""

    engine: int
    pin: int | None
    timeout: float
    answered: str | None = None  # the digest of the canary that this launch has answered before
    prompts: tuple[str, ...] = ()  # to send in its place, so that the answers can be checked
    cache_salt: str | None = None  # keeps those prompts from what earlier weights have cached


@dataclass(frozen=True)
class GatherEvidence:
    """Answered by EvidenceGathered."""

    pids: tuple[int, ...]


@dataclass(frozen=True)
class SaveHistory:
    history: History


@dataclass(frozen=True)
class SaveIncident:
    """Add the incident, or update the one with the same target, time and cause."""

    incident: Incident


@dataclass(frozen=True)
class SaveRecording:
    """`scrub` takes secrets and prompts out of a text; too slow for the core to do on them all."""

    incident: Incident
    recording: Recording
    scrub: Callable[[str], str] = field(compare=False, repr=False)


@dataclass(frozen=True)
class Announce:
    """Tell the operator what happened, and why."""

    event: str
    reason: str
    level: Literal["info", "warning", "error"] = "info"
    details: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Notify:
    """Tell people of an outage, if they have asked for that. Nothing waits for it."""

    kind: MessageKind
    outage: NotifiedOutage
    incident: Incident | None  # the latest; None if an earlier supervisor saw it
    remedies: tuple[str, ...]  # in effect now


@dataclass(frozen=True)
class RunHooks:
    """Nothing waits for them."""

    hooks: tuple[str, ...]
    event: HookEvent
    incident: Incident


@dataclass(frozen=True)
class PrepareRelaunch:
    """Run these hooks, one after another. Answered by HooksRan."""

    hooks: tuple[str, ...]
    incident: Incident | None


@dataclass(frozen=True)
class Finish:
    """Supervision of this target is over."""

    ending: Ending


ProbeAction = SampleProcesses | SampleStacks | SampleGpus | Scrape | CheckPaused | SendCanary
Action = (
    ProbeAction
    | GatherEvidence
    | StartServer
    | AttachServer
    | StopServer
    | RestoreOriginal
    | SaveHistory
    | SaveIncident
    | SaveRecording
    | Announce
    | Notify
    | RunHooks
    | PrepareRelaunch
    | Finish
)


def answer_if_it_raises(action: Action) -> seen.Event | None:
    """What the core is told in place of a result. None for an action that has no answer."""
    problem = "the probe itself failed; see the supervisor's log"
    match action:
        case StartServer() | AttachServer():
            return seen.LaunchFailed(CoreCause.LAUNCH_FAILED.value, "see the supervisor's log")
        case StopServer() | RestoreOriginal():
            return seen.StopFailed()
        case GatherEvidence():
            return seen.EvidenceGathered()
        case PrepareRelaunch():
            return seen.HooksRan()
        case SampleProcesses():
            return seen.ProcessesSampled((), problem)
        case SampleStacks(pids):
            return seen.StacksSampled({}, dict.fromkeys(pids, problem))
        case SampleGpus():
            return seen.GpusSampled((), problem)
        case Scrape():
            return seen.Scraped(seen.Reach.ANSWERED, problem=problem)
        case CheckPaused():
            return seen.PauseChecked(None)
        case SendCanary(engine):
            return seen.CanaryReturned(engine, seen.Reply.UNAVAILABLE, problem)
    return None
