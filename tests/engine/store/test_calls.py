from clawfleet.engine.store import journal
from clawfleet.engine.store.journal import read_calls
from tests.driver.support import record_ends


def test_the_calls_are_the_journals_wherever_it_is_cut(undisturbed, tmp_path):
    data, path = min(undisturbed.output.glob("journal/*")).read_bytes(), tmp_path / "journal"
    assert read_calls(path) == []
    for size in {0, 1, 5, *(end + past for end in record_ends(data) for past in (-30, -1, 0, 3, 12))}:
        path.write_bytes(data[:size])
        log = journal.read(path)[0]
        assert read_calls(path) == (log.calls if log else [])
    path.write_bytes(data + bytes(100))
    assert len(read_calls(path)) == len(journal.decode(data)[0].calls) >= 3
