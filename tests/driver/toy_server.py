"""A small OpenAI-compatible server for `serve` to run: `python toy_server.py PORT MODEL [OPTION...]`.

It uses only the standard library, so that it starts quickly. It appends what happens to `events.jsonl`, in its working
folder, and takes its key from $TOY_KEY and its version from the file `version`.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path

port, model, *words = sys.argv[1:]
options = dict(word.partition("=")[::2] for word in words)
key, numbers, in_flight = os.environ["TOY_KEY"], count(1), set()
slot = threading.Lock()


def note(event, **fields):
    with Path("events.jsonl").open("a") as file:
        file.write(json.dumps({"event": event, "model": model, "pid": os.getpid(), **fields}) + "\n")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/v1/models":
            self.reply({"data": [{"id": model, "created": os.getpid()}]})
        elif self.path == "/version" and Path("version").exists():
            self.reply({"version": Path("version").read_text()})
        elif self.path == "/metrics" and "metrics" in options:
            self.reply(f"llamacpp:requests_processing 1\nllamacpp:requests_deferred {max(0, len(in_flight) - 1)}\n")
        else:
            self.reply({}, 404)

    def do_POST(self):
        body, number = self.rfile.read(int(self.headers["Content-Length"])), next(numbers)
        if self.headers["Authorization"] != f"Bearer {key}":
            return self.reply({"error": {"message": "Invalid key."}}, 401)
        in_flight.add(number)
        note("request", in_flight=len(in_flight))
        if str(number) == options.get("die_at"):
            os.kill(os.getpid(), signal.SIGKILL)
        if str(number) == options.get("refuse_at"):
            server.shutdown()
            return server.server_close()
        if "hang_once" in options and Path("events.jsonl").read_text().count('"start"') == 1:
            time.sleep(600)
        while "until" in options and not Path(options["until"]).exists():
            time.sleep(0.01)
        with slot:
            time.sleep(float(options.get("seconds", 0)))
        in_flight.remove(number)
        usage = {"prompt_tokens": 100, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 1}}
        choice = {"message": {"content": str(sum(body))}, "finish_reason": "stop"}
        return self.reply({"model": model, "choices": [choice], "usage": usage, "system_fingerprint": port})

    def reply(self, content, status=200):
        data = (content if isinstance(content, str) else json.dumps(content)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass


def end(*arguments):
    note("end")
    os._exit(0)


print(f"settings: api_key={key}")
if "fail" in options:
    sys.exit("out of memory")
signal.signal(signal.SIGTERM, signal.SIG_IGN if "stubborn" in options else end)
child = subprocess.Popen(["sleep", "600"], start_new_session=True)  # as a worker that would keep its GPU
note("start", gpus=os.environ.get("CUDA_VISIBLE_DEVICES"), key=key, child=child.pid, argv=sys.argv)
ThreadingHTTPServer.request_queue_size = 128
server = ThreadingHTTPServer(("127.0.0.1", int(port)), Handler)
server.serve_forever(0.02)
time.sleep(600)
