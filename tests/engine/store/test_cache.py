import pytest

from clawfleet import InputError
from clawfleet.engine.store.cache import CacheStore
from clawfleet.engine.vlm.messages import Image, Reply, RequestContext, RequestInfo


def test_the_cache_tells_apart_all_that_can_change_an_answer(tmp_path):
    request, reply = ("a", "b", Image(b"c")), Reply(text="\ud800 é", usage={"prompt_tokens": 3})
    cache, info = CacheStore(tmp_path, {"seed": 0}), RequestInfo.of(request, RequestContext())
    cache.put(info, reply)
    assert CacheStore(tmp_path, {"seed": 0}).get(RequestInfo.of(request, RequestContext())) == Reply(
        **vars(reply) | {"reused": True}
    )
    assert CacheStore(tmp_path, {"seed": 1}).get(info) is None
    for other in (("ab", Image(b"c")), ("a", "b", "c"), ("a", "b", Image(b"d"))):
        assert cache.get(RequestInfo.of(other, RequestContext())) is None
    for other in ({"episode": "e"}, {"step": 1}, {"stage": "verifier"}, {"attempt": 1}):
        assert cache.get(RequestInfo.of(request, RequestContext(**other))) is None


def test_a_damaged_entry_is_a_miss_and_a_newer_cache_is_refused(tmp_path):
    cache, info = CacheStore(tmp_path, {}), RequestInfo.of(("a",), RequestContext())
    cache.put(info, Reply(text="x"))
    (entry,) = tmp_path.glob("*/*.json")
    for damaged in (entry.read_bytes()[:9], b"", b"[]", b'{"text": 3}'):
        entry.write_bytes(damaged)
        assert cache.get(info) is None
    (tmp_path / "clawfleet-cache.json").write_text('{"version": 2}')
    with pytest.raises(InputError, match="version: 2 is unknown"):
        CacheStore(tmp_path, {})
