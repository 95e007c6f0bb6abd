"""A chat-completions server on loopback whose every reply a test decides."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import clawfleet
from tests.driver.support import model_file

TURN = json.dumps({"visible_state": "A wall.", "action_id": 2, "action_name": "Turn<left><30>"})  # needs no verifier


def completion(content=TURN, reason="stop", message=(), **fields):
    choice = {"finish_reason": reason, "message": {"content": content, **dict(message)}}
    return {"choices": [choice], "model": "m", "usage": {"prompt_tokens": 2000, "completion_tokens": 50}} | fields


REFUSAL = completion(None, "content_filter")


class ScriptedServer(ThreadingHTTPServer):
    """`answer(number, body)` gives a document, or a status and a document. Requests count from 1."""

    request_queue_size = 256

    def __init__(self, answer=lambda number, body: completion(), models=({"id": "m"},)):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.models, self.bodies, self.lock = answer, list(models), [], threading.Lock()
        self.base_url = f"http://127.0.0.1:{self.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client may leave before its reply."""

    def run(self, folder, name="run", model=(), **flags):
        """Two episodes of two steps, one after the other, unless `flags` say otherwise."""
        flags = {"episodes": "builtin:2", "max_steps": 2, "serial": True, "resume": True} | flags
        config = model_file(folder, self.base_url, **dict(model))
        return clawfleet.run(clawfleet.RunConfig(output=folder / name, model_config=config, **flags))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(200, {"data": self.server.models})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        with self.server.lock:
            self.server.bodies.append(body)
            number = len(self.server.bodies)
        outcome = self.server.answer(number, body)
        self._send(*(outcome if isinstance(outcome, tuple) else (200, outcome)))

    def _send(self, status, document):
        data = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass
