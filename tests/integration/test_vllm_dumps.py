"""The stacks that vLLM's own watchdog dumps. The sample has two, which that of 0.36 wrote."""

import os
import time
from pathlib import Path

import pytest

from vllm_supervisor.probes.vllm_dumps import read_dump

SAMPLE = Path(__file__).with_name("vllm-0.36-stack-dump.txt").read_text()


@pytest.fixture
def dump(tmp_path):
    return tmp_path / f"VLLM_STACK_DUMP_for_worker_1_{os.getpid()}.log"


def read(dump):
    threads = read_dump(str(dump.parent), os.getpid(), os.getpid(), oldest=60)
    return [[frame.function for frame in stack] for stack in threads]


def test_the_last_dump_of_a_long_file_is_read_with_the_main_thread_first(dump):
    dump.write_text(SAMPLE * 1000)
    main, watchdog = read(dump)
    assert main == ["launch_kernel", "execute_model", "<module>"]
    assert watchdog[0] == "dump_stack"


def test_a_dump_from_before_the_stall_is_not_read(dump):
    dump.write_text(SAMPLE)
    os.utime(dump, (0, time.time() - 61))
    assert not read(dump)


@pytest.mark.parametrize("text", [SAMPLE[:-70], SAMPLE.replace("(Main)", "")], ids=["cut", "odd"])
def test_an_earlier_dump_never_stands_in_for_a_broken_one(dump, text):
    dump.write_text(SAMPLE + text)
    assert not read(dump)


def test_a_pipe_in_its_place_is_not_waited_for(dump):
    os.mkfifo(dump)
    assert not read(dump)
