"""A secret that an earlier release has stored goes when the next one starts."""

import gzip
import sqlite3
from contextlib import closing
from pathlib import Path

from tests.harness import Daemon, free_port
from tests.integration.simulated import python
from vllm_supervisor.store.database import (
    MIGRATIONS,
    read_histories,
    read_incidents,
    read_recording,
)

DUMP = Path(__file__).with_name("state-format-1.sql").read_text()
RECORDING = (Path(__file__).parents[1] / "unit/recording-format-1.jsonl").read_text()
URL = "redis://me:Zq7/Xv9@cache"
REMEDY = '{"remedy":"a","change":{"env":{"A_TOKEN":"Zq7"}},"against":{"cause":"unknown","stage":"serving"},"probation":1}'


def test_secrets_go_from_histories_incidents_recordings_and_free_pages(tmp_path):
    (tmp_path / "state").mkdir()
    path = tmp_path / "state/state.db"
    dump = DUMP.replace('"NCCL_P2P_DISABLE": "1"', '"NCCL_P2P_DISABLE": "1", "A_TOKEN": "Zq7"')
    dump = dump.replace("its peer waits", f"{URL} --api-key ''***'' waits")
    recording = RECORDING.replace('"remedies":[]', f'"remedies":[{REMEDY}]')
    recording = recording.replace('"env":{}', '"env":{"VLLM_PASS":"Zq7"}')
    recording = recording.replace('"vllm serve"', f'"vllm serve {URL}"')
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(f"{dump} {' '.join(MIGRATIONS[1:3])} PRAGMA user_version = 3;")
        connection.execute("PRAGMA secure_delete = OFF")
        with connection:
            connection.execute(
                "INSERT INTO recordings VALUES (1, ?)", [gzip.compress(recording.encode())]
            )
            connection.execute("INSERT INTO recordings VALUES (2, ?)", [b"damaged"])
            connection.execute("INSERT INTO histories VALUES ('gone', ?)", [URL * 5000])
        with connection:
            connection.execute("DELETE FROM histories WHERE target = 'gone'")
    before = read_incidents(path)

    idle = python("import time; time.sleep(600)")
    options = ["--name", "other", "--url", f"http://127.0.0.1:{free_port()}"]
    with Daemon(tmp_path, idle, options=options) as daemon:
        daemon.wait_for(lambda: b"Zq7" not in path.read_bytes())
        assert not daemon.events("store")
    (remedy,) = read_histories(path)["vllm"]["remedies"]
    assert remedy["change"]["env"] == {"NCCL_P2P_DISABLE": "1", "A_TOKEN": "***"}
    assert repr(read_incidents(path)) == repr(before).replace("me:Zq7/Xv9", "***")
    assert b"Zq7" not in gzip.decompress(read_recording(path, 1))
    assert "gpu-oom" in daemon.ask("replay", 1, "--json")
