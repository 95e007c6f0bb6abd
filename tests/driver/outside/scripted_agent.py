"""An outside agent for tests. Each start takes the next script from PLAN, and notes what it met in PLAN.notes."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from threading import Thread
from urllib.error import HTTPError
from urllib.request import Request, urlopen

plan = Path(sys.argv[1])
script, *later = json.loads(plan.read_text())
plan.write_text(json.dumps(later))
steps = 0


def note(**fields):
    with plan.with_suffix(".notes").open("a") as file:
        print(json.dumps(fields), file=file)


def post(url, body):
    headers = {"Authorization": f"Bearer {os.environ['CLAWFLEET_MCP_TOKEN']}"}
    try:
        return json.load(urlopen(Request(url, json.dumps(body).encode(), headers)))
    except HTTPError as error:
        return json.load(error)


def call(tool, action):
    global steps
    arguments = {"request_id": f"r{steps}", "observation_id": steps, "action_name": action, "visible_state": "A wall."}
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool, "arguments": arguments}}
    result = post(os.environ["CLAWFLEET_MCP_URL"], message)["result"]
    steps += not result["isError"]
    note(result=result["content"][0]["text"])


def ask():
    body = {"model": "dearer", "max_tokens": 10**6, "messages": [{"role": "user", "content": f"Step {steps}?"}]}
    note(reply=post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body))


def ask_and_leave():
    note(pid=os.getpid())
    Thread(target=ask, daemon=True).start()
    while not plan.with_suffix(".asked").exists():
        time.sleep(0.01)


def leave_children():
    """One leaves the process group, and one clears its environment."""
    options = {"start_new_session": True}, {"env": {}}
    note(pids=[os.getpid(), *(subprocess.Popen(["/bin/sleep", "600"], **each).pid for each in options)])


def describe():
    prompt, image = (Path(os.environ[f"CLAWFLEET_{name}_FILE"]) for name in ("PROMPT", "IMAGE"))
    print("My token is", os.environ["CLAWFLEET_MCP_TOKEN"])
    found = {"prompt": prompt.read_text(), "stdin": sys.stdin.read(), "image": image.read_bytes()[:4].hex()}
    note(env=dict(os.environ), cwd=str(Path.cwd()), files=os.listdir(), leads=os.getpgrp() == os.getpid(), **found)  # noqa: PTH208


COMMANDS = {
    "turn": lambda: call("turn", "Turn<left><30>"),
    "stand": lambda: call("stand", "Stop/Stand"),
    "bad": lambda: call("turn", "Turn 90"),
    "ask": ask,
    "ask-and-leave": ask_and_leave,
    "crash": lambda: sys.exit("Out of cheese."),
    "hang": lambda: time.sleep(600),
    "children": leave_children,
    "clear-environment": lambda: os.execve("/bin/sleep", ["sleep", "600"], {}),
    "describe": describe,
}
for word in script.split():
    COMMANDS[word]()
