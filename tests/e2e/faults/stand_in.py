"""An API server and its engine that start in milliseconds: `FOLDER serve MODEL --port PORT`.

It is steered by files in FOLDER:

    hang     the engine freezes at its next step, once
    sick     it freezes at the second step of every launch
    gate     a step waits while this exists, and says so in `waiting`
    chatty   a step prints more than a pipe holds
    flood    is copied to standard output, where nothing else goes
    replies  "PATH NAME": that route sends the reply of this name in replies.py

Each launch adds a line to `launches`, and each of those replies one to `replied`.
"""
# pathlib is slow to import.
# ruff: noqa: PTH108, PTH123

import _signal as signal  # the modules on top of these would double the time to start
import _socket as socket
import _thread
import fcntl
import mmap
import os
import sys
import time

PORT = int(sys.argv[sys.argv.index("--port") + 1])
tokens, one_step = 0, _thread.allocate_lock()


def exists(name):
    return os.access(name, os.F_OK)


def note(name, *words):
    with open(name, "a") as file:
        print(*words, file=file)


def log(line):
    try:
        print(line, file=sys.stderr, flush=True)
    except BrokenPipeError:  # as with Python's logging, a lost reader ends nothing
        return


def is_alone():
    """The lock passes to the engine, and holds until both processes have ended."""
    try:
        fcntl.flock(os.open("lock", os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def shared_memory():
    with open(f"/dev/shm/psm_{PORT}_{os.getpid()}", "w+b") as file:
        file.truncate(4096)
        return mmap.mmap(file.fileno(), 0)


def engine(line):
    prefix, steps = f"(EngineCore pid={os.getpid()}) INFO 01-01 00:00:00 [core.py:1]", 0
    log(f"{prefix} Starting to load model")
    while line.recv(1):
        if exists("hang"):
            os.unlink("hang")
            freeze()
        if steps and exists("sick"):
            freeze()
        while exists("gate"):
            note("waiting")
            time.sleep(0.02)
        if exists("chatty"):
            log(f"{prefix} a step\n" * 2000)
        steps += 1
        line.send(b".")
    time.sleep(600)  # vLLM's orphans stay too


def freeze():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(600)


def flood():
    while not exists("flood"):
        time.sleep(0.05)
    with open("flood", "rb") as file, open(1, "wb") as out:
        while chunk := file.read(2**16):
            out.write(chunk)


def reply_to(path, line):
    global tokens
    if path == "/v1/completions":
        with one_step:
            line.send(b".")
            line.recv(1)
            tokens += 2
    if exists("replies"):
        with open("replies") as file:
            route, name = file.read().split()
        if route == path:
            from replies import REPLIES

            note("replied", name)
            return REPLIES[name]()
    body = {
        "/health": "{}",
        "/version": '{"version": "0.32.0"}',
        "/metrics": f"vllm:generation_tokens_total {tokens}\n",
        "/v1/models": '{"data": [{"id": "model"}]}',
        "/v1/completions": '{"choices": [{"text": " token"}]}',
    }.get(path, "")
    status = "200 OK" if body else "404 Not Found"
    return [f"HTTP/1.1 {status}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()]


def answer(client, line):
    try:
        if request := client.recv(2**16):
            for chunk in reply_to(request.split()[1].decode(), line):
                client.sendall(chunk)
            client.shutdown(socket.SHUT_WR)
            while client.recv(2**16):  # closing with a body unread would reset the connection
                pass
    except ConnectionError:
        pass
    finally:
        client.close()


def main():
    os.chdir(sys.argv[1])
    alone, _memory = is_alone(), shared_memory()
    ours, its = socket.socketpair()
    if not (child := os.fork()):
        ours.close()
        return engine(its)
    note("launches", os.getpid(), child, int(alone), *(os.getenv(n, 0) for n in ("RUN", "RUNG")))
    listener = socket.socket()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind(("127.0.0.1", PORT))
    listener.listen()
    _thread.start_new_thread(flood, ())
    while True:
        _thread.start_new_thread(answer, (socket.socket(fileno=listener._accept()[0]), ours))


main()
