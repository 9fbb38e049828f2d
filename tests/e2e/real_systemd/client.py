"""A client of the server on port 8000, run inside the machine. It fails if a request does.

client.py steady FILE       asks again and again for as long as the file exists
client.py during COMMAND    runs the command while one long request is in flight
"""

import json
import subprocess
import sys
import time
from http.client import HTTPConnection
from pathlib import Path


def ask(tokens, meanwhile=lambda: None):
    connection = HTTPConnection("127.0.0.1", 8000, timeout=60)
    connection.request("POST", "/v1/completions", json.dumps({"max_tokens": tokens}))
    meanwhile()
    reply = connection.getresponse()
    assert reply.status == 200, reply.status
    assert json.load(reply)["choices"]
    connection.close()


mode, argument = sys.argv[1:]
answers = 0
if mode == "during":
    ask(120, lambda: subprocess.run(argument, shell=True, check=True))
    answers += 1
while mode == "steady" and Path(argument).exists():
    ask(5)
    answers += 1
    time.sleep(0.05)
print(answers)
