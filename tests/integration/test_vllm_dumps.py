"""The stacks that vLLM's own watchdog dumps. The sample has two, which that of 0.36 wrote."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from vllm_supervisor.probes.vllm_dumps import read_dump

SAMPLE = Path(__file__).with_name("vllm-0.36-stack-dump.txt").read_text()
# This dumps as the watchdog of 0.33 and 0.34 does, from a thread of its own.
WITH_FAULTHANDLER = r"""
import faulthandler, os, sys, threading, time

def dump_stack():
    stuck.acquire()
    print("\n>>> Call stack dump #1 at", time.ctime(), "due to feed timeout\n")
    faulthandler.dump_traceback(file=sys.stdout, all_threads=True)
    print("\n" + "=" * 64, flush=True)
    os._exit(0)

def launch_kernel():
    stuck.release()
    time.sleep(60)

def execute_model(depth):
    execute_model(depth - 1) if depth > 1 else launch_kernel()

(stuck := threading.Lock()).acquire()
threading.Thread(target=dump_stack).start()
for _ in range(int(sys.argv[1])):
    threading.Thread(target=time.sleep, args=[60]).start()
execute_model(int(sys.argv[2]))
"""


def as_of_0_33(idle_threads=1, depth=1):
    command = [sys.executable, "-c", WITH_FAULTHANDLER, str(idle_threads), str(depth)]
    return subprocess.check_output(command, text=True)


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


def test_a_dump_of_0_33_is_read_with_the_main_thread_first(dump):
    dump.write_text(as_of_0_33(depth=2) + as_of_0_33())
    main, watchdog, _ = read(dump)
    assert main == ["launch_kernel", "execute_model", "<module>"]
    assert watchdog[0] == "dump_stack"


def test_a_stack_too_deep_for_faulthandler_still_shows_where_it_is_stuck(dump):
    dump.write_text(as_of_0_33(depth=200))
    assert read(dump)[0][:2] == ["launch_kernel", "execute_model"]


def test_no_other_thread_stands_in_for_a_main_one_that_faulthandler_left_out(dump):
    dump.write_text(as_of_0_33(idle_threads=100))
    assert not read(dump)


def test_a_dump_of_0_33_that_is_still_being_written_is_not_read(dump):
    text = as_of_0_33()
    dump.write_text(text + text[: text.rindex("Thread 0x")])
    assert not read(dump)


def test_threads_with_names_are_read(dump):
    dump.write_text(as_of_0_33().replace(" (most recent", " [VLLM::Worker] (most recent"))
    assert read(dump)[0][0] == "launch_kernel"


def test_a_frame_without_a_line_number_is_kept(dump):
    for text, unknown in (SAMPLE, "None"), (as_of_0_33(), "???"):
        dump.write_text(re.sub(r"line \d+", f"line {unknown}", text))
        assert read(dump)[0] == ["launch_kernel", "execute_model", "<module>"]
