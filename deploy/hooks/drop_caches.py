#!/usr/bin/env python3
"""A hook that drops the kernel's caches, for GPUs that share the host's memory. See docs/config.md.

Its argument is the kernel's file, which only root can write, or the socket of drop-caches.socket,
behind which root runs this same program. It keeps to the standard library of Python 3.8.
"""

import errno
import os
import socket
import subprocess
import sys
from pathlib import Path

PAGES_AND_INODES = b"3\n"
DONE = "dropped the caches"


def drop(file: Path) -> None:
    descriptor = os.open(file, os.O_WRONLY)  # never created: a wrong path must not pass
    try:
        subprocess.run(["sync"], check=False)  # pages that are not yet written would stay
        os.write(descriptor, PAGES_AND_INODES)
    finally:
        os.close(descriptor)


def ask(address: Path) -> None:
    """Waits for the answer, so that the relaunch does too."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(address))
        with connection.makefile(errors="replace") as answer:
            said = answer.read().strip()
    if said != DONE:
        sys.exit(f"{address}: {said or 'no answer'}")


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit("give one argument: /proc/sys/vm/drop_caches, or the socket that stands for it")
    path = Path(sys.argv[1])
    try:
        if path.is_socket():
            ask(path)
        else:
            drop(path)
    except OSError as error:
        lacks_right = error.errno in (errno.EACCES, errno.EPERM, errno.EROFS)
        hint = "; see docs/config.md for the right that this needs" if lacks_right else ""
        sys.exit(f"{error.filename or path}: {error.strerror}{hint}")
    print(DONE)


if __name__ == "__main__":
    main()
