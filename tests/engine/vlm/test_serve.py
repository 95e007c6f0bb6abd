"""The `serve` key of a model config, and the reading of servers' metrics."""

import random
import re
from pathlib import Path

import pytest

from clawfleet.engine.release.paper import request_differences
from clawfleet.engine.vlm.config import load_model_config
from clawfleet.engine.vlm.serve import PRESETS, ServeConfig
from clawfleet.engine.vlm.server_metrics import parse_metrics
from clawfleet.errors import InputError
from clawfleet.utils.strict_model import validated

CONFIGS = Path(__file__).parents[3] / "configs/models"


def command(serve, model="Qwen/Qwen3.6-27B"):
    return " ".join(serve.command_line(model, port=20001, gpus=2, gpu_share=0.85, key_file="/private/key.yaml"))


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_listens_on_loopback_and_gets_its_key_privately(preset):
    serve = ServeConfig(preset=preset, args=["--limit", '{"image": 4}', 8])
    line, variables = command(serve), serve.environment(port=20001, key="s3cret", key_file="/private/key.yaml")
    assert "--host 127.0.0.1 --port 20001" in line and line.endswith('--limit {"image": 4} 8')
    assert "s3cret" in variables.values() or ("/private/key.yaml" in line and "s3cret" in serve.key_file_text("s3cret"))


def test_a_server_finds_the_programs_of_its_own_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "/usr/bin")
    serve = ServeConfig(preset="vllm", program="venv/bin/vllm").in_folder(tmp_path)
    assert serve.environment(port=1, key="", key_file="")["PATH"] == f"{tmp_path}/venv/bin:/usr/bin"


def test_llama_cpp_takes_a_file_or_a_repository():
    assert "--model weights/m.gguf --alias m" in command(ServeConfig(preset="llamacpp", weights="weights/m.gguf"), "m")
    assert "--hf-repo owner/m-GGUF:Q8_0" in command(ServeConfig(preset="llama.cpp"), "owner/m-GGUF:Q8_0")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "give either a command or a preset"),
        ({"preset": "vllm", "command": ["x", "{port}"]}, "give either a command or a preset"),
        ({"command": "x --port {port}"}, "command: expected a list of words"),
        ({"command": ["x"]}, "must hold {port}"),
        ({"command": ["x", "{port}", "--token={key}"]}, "command: other users can read a command line"),
        ({"preset": "vllm", "args": ["--hf-token", "abc"]}, "args: other users can read a command line"),
        ({"preset": "vllm", "args": ["--host=0.0.0.0"]}, "the preset sets --host"),
        ({"preset": "vllm", "resource_args": ["--reasoning-parser=qwen3"]}, "so it belongs in args"),
        ({"preset": "vllm", "resource_args": ["--tensor_parallel_size", 2]}, "give serve.gpus instead"),
        ({"preset": "vllm", "env": {"CUDA_VISIBLE_DEVICES": "0"}}, "env: clawfleet sets CUDA_VISIBLE_DEVICES"),
        ({"preset": "vllm", "gpu": 1}, "did you mean 'gpus'"),
    ],
)
def test_a_mistake_is_named(fields, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        validated(ServeConfig, fields, "serve")


def test_the_identity_has_only_what_can_change_an_answer():
    env = {"HF_TOKEN": "a-token-of-the-user", "VLLM_BATCH_INVARIANT": "1"}
    serve = ServeConfig(preset="vllm", args=["-a"], resource_args=["-b"], env=env, gpus=4, program="~/vllm", cwd="/")
    assert serve.identity() == {"preset": "vllm", "args": ["-a"], "env": {"VLLM_BATCH_INVARIANT": "1"}}
    assert serve.secrets == [env["HF_TOKEN"]]


def test_weights_are_known_by_their_contents_or_their_commit(tmp_path):
    def revisions(model="m", **fields):
        return (
            ServeConfig(preset="vllm", env={"HF_HUB_CACHE": "hub"}, **fields)
            .in_folder(tmp_path)
            .weights_revisions(model)
        )

    for name, weights in ("a", b"one"), ("copy", b"one"), ("b", b"two"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text("{}")
        (tmp_path / name / "model.safetensors").write_bytes(weights)
    assert revisions(weights="a") == revisions(weights="copy") != revisions(weights="b")

    (refs := tmp_path / "hub/models--owner--name/refs").mkdir(parents=True)
    (refs / "main").write_text("abc\n")
    assert revisions("owner/name") == revisions(weights="owner/name") == ["owner/name@abc"]
    assert revisions("owner/name", args=[f"--revision={'f' * 40}"]) == [f"owner/name@{'f' * 40}"]


def test_missing_weights_are_named(tmp_path):
    serve = ServeConfig(preset="llama.cpp", program="true", weights="m.gguf", args=["--mmproj=p.gguf"]).in_folder(
        tmp_path
    )
    for name in "m.gguf", "p.gguf":
        assert serve.missing_input("m") == f"serve: found no weights at {tmp_path / name}"
        (tmp_path / name).touch()
    assert serve.missing_input("m") is None


def test_the_papers_open_models_are_served_as_published():
    models = [load_model_config(path, keyless=True) for path in CONFIGS.glob("paper/*.json")]
    served = [model for model in models if model.serve]
    assert len(served) == 5 and not any(map(request_differences, served))
    assert not any(model.serve.weights_changes(model.model) for model in served)
    for model in served:  # vLLM's default would need more Mamba cache than fits beside Qwen's weights
        assert ("--max-num-seqs" in model.serve.resource_args) == model.model.startswith("Qwen/")
    quantised = ServeConfig(preset="vllm", weights="Qwen/Qwen3.6-27B-FP8", args=["--kv-cache-dtype=fp8"])
    assert quantised.weights_changes("Qwen/Qwen3.6-27B") == ["server flag --kv-cache-dtype", "weights Qwen3.6-27B-FP8"]


VLLM = """\
# TYPE vllm:num_requests_running gauge
vllm:num_requests_running{engine="0",model_name="a } b"} 3.0
vllm:num_requests_running{engine="1",model_name="a } b"} 4.0
vllm:num_requests_waiting{engine="0"} 1.0 1700000000000
vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 1.0
vllm:kv_cache_usage_perc{engine="0"} 0.5
vllm:kv_cache_usage_perc{engine="1"} 1.0
vllm:gpu_cache_usage_perc{engine="0"} 0.5
vllm:num_preemptions_created{engine="0"} 1.7e+09
vllm:prefix_cache_hits_total{engine="0"} 2e+06
vllm:prefix_cache_queries_total{engine="0"} NaN
"""


def test_each_servers_metrics_are_read():
    assert parse_metrics(VLLM) == {"running": 7, "waiting": 1, "kv_usage": 0.75, "cached_tokens": 2e6}
    sglang = 'sglang:num_running_reqs{a="b"} 162.0\r\nsglang_num_queue_reqs 2826.0\r\nsglang:token_usage 0.28\r\n'
    assert parse_metrics(sglang) == {"running": 162, "waiting": 2826, "kv_usage": 0.28}
    assert parse_metrics("llamacpp:requests_processing 4\nllamacpp:requests_deferred 2") == {"running": 4, "waiting": 2}
    assert not parse_metrics("<html>llamacpp:requests_processing 4</html>")


def test_damaged_metrics_give_only_usable_numbers():
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choice("-e9 \n{") if rng.random() < 0.02 else char for char in VLLM)
        assert all(0 <= value < float("inf") for value in parse_metrics(text).values())


def test_a_key_inside_a_word_of_the_command_is_refused_but_the_path_of_one_is_not():
    for word in "HF_TOKEN=hf_0123456789abcdefghij", "--proxy=http://me:password@127.0.0.1:9":
        with pytest.raises(ValueError, match="give a key in env"):
            ServeConfig(command=["env", word, "server", "{port}"])
    assert ServeConfig(command=["server", "{port}", "--api-key-file={key_file}", "--ssl-key=/etc/ssl/private/my.pem"])


@pytest.mark.parametrize(
    "words",
    [
        ["--token", "letmein-4711"],
        ["--verbose", "--password=hunter22"],
        ["--admin_api_key", 123456789],
        ["sh", "-c", "server --auth-token 'letmein-4711'"],
        ["env", "MY_TOKEN=letmein-4711"],
    ],
)
def test_a_credential_is_known_by_the_flag_before_it(words):
    with pytest.raises(InputError, match="give a key in env") as refusal:
        validated(ServeConfig, {"command": ["server", "{port}", *words]}, "serve")
    assert not re.search("4711|hunter|12345", str(refusal.value))


def test_ordinary_flags_are_not_taken_for_credentials():
    words = "--max-num-batched-tokens 16384000 --tokenizer owner/name --eos-token <|im_end|> --auth none"
    words += " --use-auth-token --verbose --api-key-file keys.txt --token {key_file} --secret /run/secrets/a"
    assert ServeConfig(preset="vllm", args=words.split()).args == tuple(words.split())
