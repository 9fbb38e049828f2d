"""Runs in a server's place, and prints what it may do: "ok", or the name of the error."""

import errno
import json
import mmap
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path


def outcome(function, *arguments):
    try:
        function(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]
    return "ok"


def write_in(folder):
    path = Path(folder, f"written-{os.getpid()}")
    path.write_text("")
    path.unlink()


def build_and_run_in(folder):
    subprocess.run([shutil.copy("/bin/true", folder)], check=True)


def executable_memory():
    mmap.mmap(-1, 4096, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC).close()


report = {
    "devices": {outcome(os.open, path, os.O_RDWR) for path in sys.argv[1:]} == {"ok"},
    "executable memory": outcome(executable_memory),
    "build in HOME": outcome(build_and_run_in, Path.home()),
    "build in /tmp": outcome(build_and_run_in, "/tmp"),
    "write /dev/shm": outcome(write_in, "/dev/shm"),
    "list interfaces": outcome(socket.if_nameindex),
    "set affinity": outcome(os.sched_setaffinity, 0, os.sched_getaffinity(0)),
    "write /srv/open": outcome(write_in, "/srv/open"),
    "list /home": outcome(os.listdir, "/home"),
    "the host's /tmp": outcome(os.stat, "/tmp/of-the-host"),
    "packet socket": outcome(socket.socket, socket.AF_PACKET, socket.SOCK_RAW),
}
print(json.dumps(report))
