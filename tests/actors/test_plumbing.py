import asyncio

from hypothesis import given, settings
from hypothesis import strategies as st

from clawfleet.actors.host_link import Outbox


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.sampled_from(["put", "enclose", "wake", "drain", "turn"]), max_size=30))
def test_every_message_leaves_once_and_in_order_and_only_the_last_drain_waits(moves):
    async def play():
        outbox, sent, drains = Outbox(), [], []
        for index, move in enumerate([*moves, "drain", "turn", "turn", "turn"]):
            if move in ("put", "enclose"):
                getattr(outbox, move)(index)
                sent.append(index)
            elif move == "wake":
                outbox.wake()
            elif move == "drain":
                drains.append(asyncio.create_task(outbox.drain()))
            else:
                await asyncio.sleep(0)
        assert all(drain.done() for drain in drains[:-1])
        early = [message for drain in drains if drain.done() for message in drain.result()]
        assert {index for index in sent if moves[index] == "put"} <= set(early)
        outbox.wake()
        assert [message for lot in await asyncio.gather(*drains) for message in lot] == sent

    asyncio.run(play())
