"""How episodes are shared while a large fleet comes up. The actors are stand-ins that start when told to."""

import asyncio
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from clawfleet.actors import fleet as fleet_module
from clawfleet.actors.fleet import NodeSpec, RayFleet
from clawfleet.actors.rpc import SERVER, SIMULATOR
from clawfleet.actors.supervisor import ActorInstance, ActorSupervisor
from clawfleet.engine.ports import FleetError, MotionChecks, SimulatorCheck
from clawfleet.schedulers.placement import PlacementPolicy, QueuedJob

EPISODES, SIMULATORS, SERVERS = 1218, 60, 4


class StandIn(ActorSupervisor):
    async def run(self):
        pass

    def come_up(self):
        self.instance = ActorInstance(None)
        self.start_result = MotionChecks({}, []) if self.role == SERVER else SimulatorCheck(renderer=self.name)
        self._changed.set()

    def give_up(self):
        self.given_up = "no GPU"
        self._changed.set()


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


@pytest.fixture
async def begin(monkeypatch):
    monkeypatch.setattr(fleet_module, "ActorSupervisor", StandIn)
    monkeypatch.setattr(fleet_module, "this_node", lambda: "node")
    fleets = []

    async def begin(slots, servers=SERVERS, **options):
        async def ask(trials):
            return slots(len(trials))

        async def nodes():
            yield [NodeSpec(node_id="node", motion=[None] * servers, simulators=[(None, None)] * SIMULATORS, slots=ask)]

        sizes = SimpleNamespace(concurrency=EPISODES, hosts=8, max_batch=256, motion_servers=servers)
        fleets.append(RayFleet(nodes(), sizes, "", 300, **options))
        starting = asyncio.create_task(fleets[-1].start(None))
        await settle()
        return fleets[-1], starting, fleets[-1]._supervisors[SERVER], fleets[-1]._supervisors[SIMULATOR]

    yield begin
    for fleet in fleets:
        await fleet.close()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("slots", "each"), [(lambda up: 10_000, (20, 21)), (lambda up: 5 * up, (5,))])
async def test_in_whatever_order_actors_come_up_each_gets_its_share(begin, seed, slots, each, caplog):
    fleet, starting, servers, simulators = await begin(slots)
    placement, loads = PlacementPolicy([QueuedJob("m", "")] * EPISODES, {"m": EPISODES}, EPISODES, 0), Counter()
    served = Counter()
    for supervisor in random.Random(seed).sample(servers + simulators, SERVERS + SIMULATORS):
        supervisor.come_up()
        await settle()
        ready = {n for n, each in enumerate(simulators) if each.start_result and servers[n % SERVERS].start_result}
        assert set(fleet.slots()) == ready and starting.done() == bool(ready)
        placement.resize(fleet.slots())
        while taken := placement.take(lambda job: True, lambda model: False):
            loads[taken[1]] += 1
            served[fleet.server_of(taken[1])] += 1
    assert len(loads) == SIMULATORS and set(loads.values()) == set(each)
    assert loads.total() == min(EPISODES, slots(SIMULATORS)) and min(served.values()) >= 15 * min(each)
    assert caplog.text.count("memory allows") == (slots(SIMULATORS) < EPISODES)


async def test_the_shares_of_actors_that_are_given_up_go_to_the_rest(begin):
    fleet, _, servers, simulators = await begin(lambda up: 10_000)
    for supervisor in servers[0], simulators[1]:
        supervisor.come_up()
    for supervisor in *servers[1:], simulators[0], *simulators[2:]:
        supervisor.give_up()
    await settle()
    assert fleet.slots() == {1: 10_000} and fleet.server_of(1) == 0


async def test_losing_the_only_simulator_that_had_memory_leaves_room_for_one(begin):
    fleet, _, servers, simulators = await begin(lambda up: 1)
    for supervisor in servers + simulators:
        supervisor.come_up()
    await settle()
    simulators[0].give_up()
    assert fleet.slots() == {1: 1}


async def test_a_fleet_with_no_motion_server_says_why_without_waiting_for_its_simulators(begin):
    _, starting, (server,), _ = await begin(lambda up: up, servers=1)
    server.give_up()
    with pytest.raises(FleetError, match="no GPU"):
        await starting


async def test_a_benchmark_waits_for_the_last_actor(begin):
    _, starting, servers, simulators = await begin(lambda up: 10_000, wait_for_all=True)
    for supervisor in servers + simulators:
        assert not starting.done()
        supervisor.come_up()
        await settle()
    await starting
