"""Commands that serve until they are stopped: `node` and `serve-mock`."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from threading import Event
from typing import Annotated

from typer import Option

from clawfleet.cli.output import AsJson, say
from clawfleet.engine.workload import median_call_s
from clawfleet.errors import InputError
from clawfleet.mock.settings import BATCH_FAULTS, FAULTS, ODDITIES, MockSettings
from clawfleet.utils.machine import usable_cpus
from clawfleet.utils.validation import user_path


def node(
    address: Annotated[
        str | None, Option(metavar="HOST:PORT", help="The head to join.  [default: be the head]")
    ] = None,
    port: Annotated[int, Option(min=0, max=65535, help="Where a head listens; 0 picks a free port.")] = 6379,
    ip: Annotated[str | None, Option(help="This machine's address, as the other nodes reach it.")] = None,
    cores: Annotated[int | None, Option(min=0, help="Cores for motion and simulators.  [default: all]")] = None,
    temp_dir: Annotated[
        Path | None, Option(metavar="DIR", help="For Ray's logs and for copies of weights, while the node is up.")
    ] = None,
) -> None:
    """Make this machine a cluster node for runs with --address, until stopped."""
    from clawfleet.actors.ray_setup import serve_node

    serve_node(address, port, ip, usable_cpus() if cores is None else cores, temp_dir and user_path(temp_dir))


def serve_mock(
    port: Annotated[int, Option(help="The port on 127.0.0.1; 0 takes a free one.")] = 8100,
    seed: Annotated[int, Option(help="Seeds replies, latency and faults.")] = 0,
    published_workload: Annotated[
        bool, Option("--published-workload", help="Imitate the actions and latency of a published run's model.")
    ] = False,
    reasoning: Annotated[bool, Option("--reasoning", help="Return reasoning text with each reply.")] = False,
    latency: Annotated[
        float | None, Option(help="Median seconds to a reply.  [default: 0.5, or the published workload's]")
    ] = None,
    latency_sigma: Annotated[
        float, Option(help="Spread of the logarithm of the latency.")
    ] = MockSettings.latency_sigma,
    slots: Annotated[int | None, Option(help="Requests served at once; the rest queue.")] = None,
    rate_limit: Annotated[float | None, Option(help="Requests a second; the rest get 429.")] = None,
    wait_hints: Annotated[bool, Option(help="Whether a 429 says when to come back.")] = True,
    context_tokens: Annotated[int | None, Option(help="A longer prompt gets 400.")] = None,
    queue: Annotated[Path | None, Option(metavar="DIR", help="Also answer the file queue in this folder.")] = None,
    require_key: Annotated[str | None, Option(help="A made-up key; any other gets 401.")] = None,
    revoke_after: Annotated[int | None, Option(help="Answer 401 after this many requests.")] = None,
    fault: Annotated[
        list[str] | None, Option(metavar="KIND=SHARE", help=f"Fail this share of tries: {', '.join(FAULTS)}.")
    ] = None,
    oddity: Annotated[
        list[str] | None,
        Option(metavar="KIND=SHARE", help=f"Make this share of answers unusable: {', '.join(ODDITIES)}."),
    ] = None,
    batch_seconds: Annotated[float, Option(help="How long a batch takes.")] = 5.0,
    batch_queue: Annotated[int | None, Option(help="Requests that may wait in batches.")] = None,
    batch_fault: Annotated[
        list[str] | None, Option(metavar="KIND=SHARE", help=f"Fail this share of batches: {', '.join(BATCH_FAULTS)}.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Serve a simulated model in the wire format of every backend, until Ctrl-C. Prints its base URL."""
    from clawfleet.mock.server import MockServer

    settings = MockSettings(
        seed=seed,
        published_workload=published_workload,
        reasoning=reasoning,
        latency_s=0.5 if latency is None else latency,
        latency_sigma=latency_sigma,
        slots=slots,
        requests_per_s=rate_limit,
        wait_hints=wait_hints,
        context_tokens=context_tokens,
        api_key=require_key,
        revoke_after=revoke_after,
        faults=_shares("--fault", fault),
        oddities=_shares("--oddity", oddity),
        batch_s=batch_seconds,
        batch_queue=batch_queue,
        batch_faults=_shares("--batch-fault", batch_fault),
    )
    if published_workload and latency is None:
        settings = replace(settings, latency_s=median_call_s(settings.latency_sigma))
    with MockServer(settings, port, queue and user_path(queue)) as server, suppress(KeyboardInterrupt):
        print(json.dumps({"base_url": server.base_url}) if as_json else server.base_url, flush=True)
        say("The simulated provider is serving. Ctrl-C stops it.")
        Event().wait()
    say(f"Served: {json.dumps(server.counts)}")


def _shares(flag: str, pairs: list[str] | None) -> dict[str, float]:
    shares = {}
    for pair in pairs or ():
        kind, _, share = pair.partition("=")
        try:
            shares[kind.strip()] = float(share)
        except ValueError:
            raise InputError(f"{flag}: expected KIND=SHARE, with a share from 0 to 1, found {pair!r}") from None
    return shares
