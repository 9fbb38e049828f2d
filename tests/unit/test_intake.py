"""The shortcut for floods changes nothing, and a flood takes bounded memory."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.saved_logs import UP
from tests.timeline import API, ENGINE, SHM_WARNING, WORKER, World, policy
from vllm_supervisor.control import recorder
from vllm_supervisor.detect.output import read_lines
from vllm_supervisor.logfiles.cleaning import Entry
from vllm_supervisor.model.observations import Printed
from vllm_supervisor.offline.diagnose import LogReader

STAMP = "03-14 10:00:00"
HEADS = [
    "",
    f"(APIServer pid={API}) ",
    f"(APIServer pid={API}) INFO:     ",
    f"(APIServer pid={API}) INFO {STAMP} [logger.py:1] ",
    f"(APIServer pid={API}) ERROR {STAMP} [serving.py:1] ",
    f"(EngineCore pid={ENGINE}) DEBUG {STAMP} [core.py:1] ",
    f"\x1b[0;36m(Worker_TP0 pid={WORKER})\x1b[0m ERROR {STAMP} [worker.py:1] ",
    f"(Worker_TP1 pid=999) INFO {STAMP} [worker.py:1] ",
    f"(EngineCore pid={ENGINE}) ERROR {STAMP} [dump_input.py:1] ",
    f"(APIServer pid=999) INFO {STAMP} [worker.py:1] ",
]
TEXTS = [
    *("", "a step", "another step", "node1:300:300 [0] NCCL INFO AllReduce", SHM_WARNING),
    *('10.0.0.1:5 - "GET /health HTTP/1.1" 200 OK', "Received request a: prompt: 'unfinished"),
    *("Exception in ASGI application", "Traceback (most recent call last):", "see prompt='secret'"),
    *("torch.OutOfMemoryError: CUDA out of memory.", "world_size=2 rank=1 local_rank=1"),
    "Dumping scheduler output for model execution: SchedulerOutput(",
    '{"message": "a step", "process": 300}',
    *("AsyncLLM output_handler failed.", "KeyError: 1", ' 10.0.0.1:5 - "POST /v1/a HTTP/1.1" 500'),
    *('10.0.0.1:5 - "POST /v1/a HTTP/1.1" 500', '10.0.0.1:5 - "POST /v1/a HTTP/1.1" 200'),
]


@st.composite
def floods(draw):
    """Few heads and texts, so that they repeat."""
    heads, texts = (
        draw(st.lists(st.sampled_from(x), min_size=2, max_size=4)) for x in (HEADS, TEXTS)
    )
    pairs = st.tuples(st.sampled_from(heads), st.sampled_from(texts))
    return [head + text for head, text in draw(st.lists(pairs, min_size=20, max_size=40))]


def known(view):
    """Without what two worlds cannot share. Any line with its head may stand for an opener."""
    aside = view.client_text and (
        view.client_text.opener[1:],
        view.client_text.text,
        view.client_text.is_error,
    )
    return vars(view) | {"redact": None, "command": None, "client_text": aside}


@settings(max_examples=80)
@given(floods(), st.sampled_from([2, 35]), st.sampled_from([0, 1]))
def test_a_batch_reads_as_its_lines_do_one_by_one(lines, seconds, node):
    worlds = World(), World()
    for world in worlds:
        world.run(seconds)
    batch, singly = (world.target.server for world in worlds)
    now = worlds[0].now
    kept = read_lines(batch, now, lines, node)
    assert kept == tuple(read_lines(singly, now, [line], node)[0] for line in lines)
    assert known(batch) == known(singly)


@settings(max_examples=80)
@given(floods(), st.lists(st.integers(0, 900), min_size=40, max_size=40))
def test_a_saved_log_reads_the_same_without_the_shortcut(lines, times):
    entries = [Entry(n, text, times[n - 2], None) for n, text in enumerate(lines, 2) if text]
    skimming, in_full = LogReader(policy()), LogReader(policy())
    skimming.read([Entry(1, UP, 0, None), *entries])
    for entry in [Entry(1, UP, 0, None), *entries]:
        in_full.read([entry])  # the first entry of each call is read in full
    assert skimming.report() == in_full.report()


def test_a_flood_between_two_ticks_is_recorded_within_the_budget(monkeypatch):
    monkeypatch.setattr(recorder, "BUDGET", 2**20)
    world = World().serving()
    for number in range(100):
        world.feed(Printed((f"(EngineCore pid={ENGINE}) {number} {'x' * 1000}",) * 50))
    printed = [
        entry for _, entry in world.target.latest.recorder.entries() if isinstance(entry, Printed)
    ]
    assert sum(len(line) for entry in printed for line in entry.lines) < 2**20
    assert " 99 " in printed[-1].lines[0]
