import gc
import signal

from hypothesis import HealthCheck, settings

# A timeline keeps all its observations, and frequent collections would walk them again and again.
gc.set_threshold(200_000)

# A shell's background job ignores ^C, and so would every command that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
