"""An outside agent that needs only Python's standard library. It wanders, and keeps straight on if it sees the target.

    clawfleet run --agent-command "python examples/mcp_agent.py" --episodes builtin:2 --output outputs/mcp

With no model it follows a fixed pattern. With one in OpenAI's format, its requests pass through clawfleet's proxy.
"""

import base64
import json
import os
from itertools import count
from pathlib import Path
from urllib.request import Request, urlopen

TURN, WALK = ("turn", "Turn<left><45>"), ("walk_forward", "Walk<forward><normal>")
QUESTION = "Do not act. Say in one sentence what you see. If the target is in view, include the word FOUND."


def post(url, token, body):
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    with urlopen(Request(url, json.dumps(body).encode(), headers)) as response:
        return json.load(response)


def call_tool(name, arguments):
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name, "arguments": arguments}}
    return post(os.environ["CLAWFLEET_MCP_URL"], os.environ["CLAWFLEET_MCP_TOKEN"], message)["result"]


def describe(task, image):
    content = [
        {"type": "text", "text": f"{task}\n\n{QUESTION}"},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{image}"}},
    ]
    url, key = os.environ["OPENAI_BASE_URL"] + "/chat/completions", os.environ["OPENAI_API_KEY"]
    reply = post(url, key, {"messages": [{"role": "user", "content": content}]})  # the proxy adds the model's name
    return reply["choices"][0]["message"]["content"] or "No description."


def main():
    task = Path(os.environ["CLAWFLEET_PROMPT_FILE"]).read_text(encoding="utf-8")
    image = base64.b64encode(Path(os.environ["CLAWFLEET_IMAGE_FILE"]).read_bytes()).decode()
    for step in count():
        seen = describe(task, image) if "OPENAI_BASE_URL" in os.environ else "I have no model to look with."
        tool, action = WALK if "FOUND" in seen or step % 3 else TURN
        arguments = {"request_id": f"step-{step}", "observation_id": step, "action_name": action, "visible_state": seen}
        result = call_tool(tool, arguments)
        text = result["content"][0]["text"]
        if result["isError"]:
            raise SystemExit(text)
        if json.loads(text.partition("\n")[0])["done"]:  # what --observe adds follows the first line
            return
        image = result["content"][1]["data"]


if __name__ == "__main__":
    main()
