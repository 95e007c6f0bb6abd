"""Sweep files, and the simulated models that they name."""

import json

FIELDS = {"max_tokens": 1200, "temperature": 0, "response_format": None}
PRICE = {"input": 2, "output": 10}


def write_model(folder, name, server, backend="openai_compatible", **keys):
    key = {} if backend == "filesystem_queue" else {"api_key": "sk-right-key"}
    fields = {"model": name, **server.model_fields(backend), **FIELDS, **key, **keys}
    (folder / f"{name}.json").write_text(json.dumps(fields))


def write_sweep(folder, names, rest="", episodes=2, steps=2):
    path = folder / "sweep.toml"
    models = json.dumps([f"{name}.json" for name in names])
    shared = f'episodes = "builtin:{episodes}"\nmax_steps = {steps}\nserial = true\noutput = "out"'
    path.write_text(f"{shared}\nmodels = {models}\n{rest}")
    return path


def dollars(counts):
    return (PRICE["input"] * counts["prompt_tokens"] + PRICE["output"] * counts["completion_tokens"]) / 1e6
