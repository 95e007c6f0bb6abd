"""Reads what vLLM, SGLang and llama.cpp publish at `/metrics`, in Prometheus's text format."""

import math
import re
from collections import defaultdict
from contextlib import suppress
from statistics import fmean

# Each quantity's name at each server. Where a server has renamed one, the newer name comes first.
_NAMES = {
    "running": ("vllm:num_requests_running", "sglang:num_running_reqs", "llamacpp:requests_processing"),
    "waiting": ("vllm:num_requests_waiting", "sglang:num_queue_reqs", "llamacpp:requests_deferred"),
    "kv_usage": ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc", "sglang:token_usage"),
    "preemptions": ("vllm:num_preemptions_total", "sglang:num_retracted_requests_total"),
    "cached_tokens": ("vllm:prefix_cache_hits_total", "sglang:cached_tokens_total"),
    "prompt_tokens": ("vllm:prefix_cache_queries_total", "sglang:prompt_tokens_total"),
}
_ANY_NAME = "|".join(name.replace(":", "[:_]") for names in _NAMES.values() for name in names)  # some exporters use "_"
_SAMPLE = re.compile(rf"^({_ANY_NAME})(?:\{{.*\}})? (\S+)(?: -?\d+)?\r?$", re.MULTILINE)
_MAX_VALUE = 2.0**53


def parse_metrics(text: str) -> dict[str, float]:
    """The quantities of `_NAMES` that the text has, over all of a server's engines. It is empty with no queue."""
    samples = defaultdict(list)
    for name, value in _SAMPLE.findall(text):
        with suppress(ValueError):
            if 0 <= float(value) <= _MAX_VALUE:
                samples[name.replace(":", "_")].append(float(value))
    found = {}
    for quantity, names in _NAMES.items():
        if values := next(filter(None, (samples.get(name.replace(":", "_")) for name in names)), None):
            found[quantity] = fmean(values) if quantity == "kv_usage" else math.fsum(values)
    return found if {"running", "waiting"} <= found.keys() else {}
