"""Every watcher's settings, in seconds. The report prints them."""

from dataclasses import dataclass

US = "vllm-supervisor"
VLLM_TIMEOUT = 300  # the default of VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS
HORIZON = 400  # vLLM's timeout, its exit, and a turn for the slowest poller
# Where vLLM's timeout does not run: a turn more than the most patient of the other watchers needs.
SHORT_HORIZON = 140
GLIMPSE = 70  # long enough for the canary and the grep
SHM_WARNING = "No available shared memory broadcast block"


@dataclass(frozen=True)
class Polling:
    period: int
    timeout: int
    failures: int = 1  # in a row, for an alert

    def __str__(self) -> str:
        failures = f"{self.failures} failures in a row" if self.failures > 1 else "1 failure"
        return f"every {self.period} s, timeout {self.timeout} s, {failures}"


MONIT = Polling(period=30, timeout=5)  # its sample file's cycle and its default timeout
HTTPOK = Polling(period=60, timeout=10)  # its manual's TICK_60 and its default timeout
LIVENESS = Polling(period=10, timeout=1, failures=3)  # Kubernetes' defaults
CANARY = Polling(period=5, timeout=30)
STEP_COUNTER = Polling(period=5, timeout=5)
STEP_COUNTER_GRACE = 120
