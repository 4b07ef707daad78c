"""What every back end promises, on each of them."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from moorage_store import (
    MAX_COMMIT_BYTES,
    MAX_COMMIT_RECORDS,
    ORIGIN,
    Commit,
    Committed,
    Conflict,
    ConflictReason,
    HistoryLost,
    LogEntry,
    Position,
    StoreUnavailable,
    TooLarge,
)
from tests.support.commits import a_commit, put, values
from tests.support.servers import wait_until

HOUR = 3600 * 10**6


def conflict_reason(outcome):
    return outcome.reason if isinstance(outcome, Conflict) else None


def test_an_unwritten_cluster_is_empty_and_unlisted(store, cluster):
    image = store.load(cluster)
    assert (image.position, image.records) == (ORIGIN, {})
    assert list(store.changes(cluster, ORIGIN).entries) == []
    assert (
        conflict_reason(store.commit(cluster, a_commit(not_after=0, priority_ticket="me", priority_ms=1000)))
        is ConflictReason.CLOCK
    )
    assert cluster not in store.clusters()


def test_records_carry_the_revision_that_wrote_them(store, cluster):
    first = put(store, cluster, ORIGIN, {"a": b"1", "b": b"2", "c": b"3"})
    second = put(store, cluster, first, {"b": b"4", "c": None, "never there": None})
    image = store.load(cluster)
    assert (image.position, image.records) == (second, {"a": (1, b"1"), "b": (2, b"4")})


def test_a_cluster_whose_records_were_all_deleted_keeps_its_history(store, cluster):
    emptied = put(store, cluster, put(store, cluster), {"key": None})
    last = put(store, cluster, emptied, {})
    assert (store.load(cluster).position, values(store, cluster), last.revision) == (last, {}, 3)


def test_any_text_and_any_bytes_come_back_in_order(store, cluster):
    writes = {"z": bytes(range(256)), "": b"", "gone": None, "é 🚢{}*%\r\t'\"": b"\xc0\n\0", "1": b"1"}
    position = put(store, cluster, ORIGIN, writes)
    (entry,) = store.changes(cluster, ORIGIN).entries
    assert (entry.position, list(entry.writes.items())) == (position, list(writes.items()))
    assert values(store, cluster) == {key: value for key, value in writes.items() if value is not None}


def test_cluster_names_cannot_reach_each_others_records(store, cluster):
    names = ["", "}", "{", "{}", "a", "a}:head", "a}:records{", "%61", "A", "*", "=a", "a\0b", "a\nb", "é 🚢"]
    for name in names:
        put(store, name, ORIGIN, {"name": name.encode()})
    assert [values(store, name) for name in names] == [{"name": name.encode()} for name in names]
    assert [name for name in store.clusters() if name in names] == sorted(names)


MINE = {"mine": b"2"}
CONFLICT_KEY_CASES = {
    "a changed key that was read": (["x", "y"], a_commit(writes=MINE, reads=["y", "z"]), ConflictReason.CONFLICT_KEY),
    "other keys": (["x"], a_commit(writes=MINE, reads=["y"]), None),
    "a key that both change and neither reads": (["x"], a_commit(writes=MINE, write_set=["x"]), None),
    "part of a name": (["node/ab"], a_commit(writes=MINE, reads=["node/a", "ab", "node/abc"]), None),
    "pattern characters": (["ab"], a_commit(writes=MINE, reads=["a.", "%a+", "[^\\n]*"]), None),
    "a carriage return": (["a\rb"], a_commit(writes=MINE, reads=["a", "b"]), None),
    "the empty name": ([""], a_commit(writes=MINE, reads=[""]), ConflictReason.CONFLICT_KEY),
    "the empty name against none": ([], a_commit(writes=MINE, reads=[""]), None),
    "exclusive": ([], a_commit(writes=MINE, exclusive=True), ConflictReason.CONFLICT_KEY),
}


@pytest.mark.parametrize(("other_write_set", "commit", "want"), CONFLICT_KEY_CASES.values(), ids=CONFLICT_KEY_CASES)
def test_conflict_keys(store, cluster, other_write_set, commit, want):
    other = put(store, cluster, ORIGIN, {"other": b"1"}, write_set=other_write_set)
    outcome = store.commit(cluster, commit)
    assert conflict_reason(outcome) is want
    assert list(outcome.missed.entries) == [LogEntry(other, {"other": b"1"})]
    assert ("mine" in values(store, cluster)) == (want is None)


CLOCKS = {
    "inside the window": (-HOUR, HOUR, None),
    "too early": (HOUR, None, ConflictReason.CLOCK),
    "too late": (None, 0, ConflictReason.CLOCK),
    "from this moment": (0, None, None),
}


@pytest.mark.parametrize(("start", "end", "want"), CLOCKS.values(), ids=CLOCKS.keys())
def test_clock_conditions(store, cluster, start, end, want):
    now = store.changes(cluster, ORIGIN).now
    not_before, not_after = (None if offset is None else now + offset for offset in (start, end))
    assert conflict_reason(store.commit(cluster, a_commit(not_before=not_before, not_after=not_after))) is want


def test_time_is_in_microseconds_since_the_epoch(store, cluster):
    before = time.time_ns() // 1000
    times = [store.load(cluster).now, store.changes(cluster, ORIGIN).now, store.commit(cluster, a_commit()).missed.now]
    assert before <= times[0] <= times[1] <= times[2] <= time.time_ns() // 1000


def test_a_writer_that_conflicted_has_priority_until_it_commits(store, cluster):
    head = put(store, cluster, write_set=["x"])
    for writer, reason in (("first", ConflictReason.CONFLICT_KEY), ("second", ConflictReason.PRIORITY)):
        commit = a_commit(reads=["x"], priority_ticket=writer, priority_ms=60_000)
        assert conflict_reason(store.commit(cluster, commit)) is reason
    for writer in ("", "second"):
        assert (
            conflict_reason(store.commit(cluster, a_commit(head, priority_ticket=writer, priority_ms=60_000)))
            is ConflictReason.PRIORITY
        )
    head = put(store, cluster, head, priority_ticket="first")
    assert put(store, cluster, head).revision == 3


def test_an_urgent_commit_passes_a_writer_with_priority_and_leaves_it_its_priority(store, cluster):
    head = put(store, cluster)
    store.commit(cluster, a_commit(exclusive=True, priority_ticket="slow", priority_ms=60_000))
    newer = put(store, cluster, head, write_set=["lease"], urgent=True)
    assert conflict_reason(store.commit(cluster, a_commit(newer))) is ConflictReason.PRIORITY

    def exclusive(**terms):
        commit = a_commit(head, exclusive=True, priority_ticket="slow", priority_ms=60_000, **terms)
        return conflict_reason(store.commit(cluster, commit))

    assert exclusive() is ConflictReason.CONFLICT_KEY
    assert exclusive(tolerates_urgent=True, reads=["lease"]) is ConflictReason.CONFLICT_KEY
    assert exclusive(tolerates_urgent=True) is None
    assert exclusive(tolerates_urgent=True) is ConflictReason.CONFLICT_KEY


def test_priority_can_be_taken_renewed_and_ended_without_a_commit(store, cluster):
    assert store.take_priority(cluster, "early", 60_000)
    assert cluster not in store.clusters()
    head = put(store, cluster)
    assert [store.take_priority(cluster, ticket, 60_000) for ticket in ("a", "b", "a")] == [True, False, True]
    assert not store.take_priority(cluster, "b", 0)
    assert conflict_reason(store.commit(cluster, a_commit(head))) is ConflictReason.PRIORITY
    assert [store.take_priority(cluster, ticket, 0) for ticket in ("a", "b")] == [True, True]
    assert conflict_reason(store.commit(cluster, a_commit(head))) is None


def test_a_commit_can_ignore_renewals_but_no_other_commit(store, cluster):
    head = put(store, cluster)
    store.take_priority(cluster, "slow", 60_000)
    put(store, cluster, put(store, cluster, head, write_set=["a"], renewal=True), write_set=["b"], urgent=True)
    terms = {"reads": ["a", "b"], "priority_ticket": "slow"}
    assert store.commit(cluster, a_commit(head, **terms)).keys == {"a", "b"}
    assert store.commit(cluster, a_commit(head, **terms, ignores_renewals=True)).keys == {"b"}


def test_a_conflict_names_every_key_that_was_read_and_changed(store, cluster):
    put(store, cluster, put(store, cluster, write_set=["a", "b"]), write_set=["b", "é", "c"])
    assert store.commit(cluster, a_commit(reads=["a", "b", "é", "d"])).keys == {"a", "b", "é"}
    assert store.commit(cluster, a_commit(reads=["d"], not_after=0)).keys == set()
    assert store.commit(cluster, a_commit(reads=["a"], exclusive=True)).keys is None


def test_a_reader_can_refuse_a_long_log(store, cluster):
    first = put(store, cluster, writes={"a": bytes(600)})
    put(store, cluster, first, {"b": bytes(600)})
    assert len(store.changes(cluster, first, 1000).entries) == 1
    with pytest.raises(TooLarge):
        store.changes(cluster, ORIGIN, 1000)


def test_some_records_can_be_read_without_the_others(store, cluster):
    assert store.read(cluster, ["a"]).position == ORIGIN
    head = put(store, cluster, put(store, cluster, writes={"a": b"1", "b": b"2"}), {"é": b""})
    found = store.read(cluster, ["é", "absent", "a"])
    assert (found.position, found.records) == (head, {"a": (1, b"1"), "é": (2, b"")})


def test_unused_priority_expires(store, cluster):
    head = put(store, cluster)
    granted = store.commit(cluster, a_commit(exclusive=True, priority_ticket="gone", priority_ms=30)).missed.now
    wait_until(lambda: store.changes(cluster, head).now >= granted + 30_000)
    assert conflict_reason(store.commit(cluster, a_commit(head))) is None


def test_a_commit_sent_again_is_answered_at_its_first_position(store, cluster):
    other = put(store, cluster, ORIGIN, {"other": b"1"})
    commit = a_commit(ORIGIN, {"key": b"mine"}, reads=["x"], write_set=["x"])
    first = store.commit(cluster, commit)
    last = put(store, cluster, first.position, {"key": b"later"}, write_set=["x"])
    again = store.commit(cluster, commit)
    assert isinstance(again, Committed)
    assert (again.position, [entry.position for entry in again.missed.entries]) == (first.position, [other])
    assert (store.load(cluster).position, values(store, cluster)["key"]) == (last, b"later")


def test_an_identity_is_not_mistaken_for_one_that_it_starts(store, cluster):
    store.commit(cluster, Commit(ORIGIN, "abc", {}))
    assert store.commit(cluster, Commit(ORIGIN, "ab", {})).position[:2] == (2, "ab")


def test_a_position_rebuilt_from_revision_and_identity_is_accepted(store, cluster):
    put(store, cluster)
    landed_late = put(store, cluster)
    assert landed_late.lineage
    assert put(store, cluster, Position(landed_late.revision, landed_late.identity)).revision == 3


FOREIGN_POSITIONS = {
    "another head": Position(2, "other"),
    "another past": Position(1, "other"),
    "the future": Position(3, "other"),
    "before the origin": Position(-1, ""),
    "a named origin": Position(0, "other"),
    "an unnamed commit": Position(1, ""),
}


@pytest.mark.parametrize("position", FOREIGN_POSITIONS.values(), ids=FOREIGN_POSITIONS.keys())
def test_a_position_from_another_history_is_refused(store, cluster, position):
    head = put(store, cluster, put(store, cluster))
    with pytest.raises(HistoryLost):
        store.changes(cluster, position)
    with pytest.raises(HistoryLost):
        store.commit(cluster, a_commit(position))
    assert store.load(cluster).position == head


@pytest.mark.parametrize("retention", [{"log_bytes": 5000}, {"log_seconds": 1e-6}], ids=["size", "age"])
def test_trimming_loses_old_positions_but_never_the_head_or_a_record(url, connect, cluster, retention):
    store, positions = connect(url, **retention), [ORIGIN]
    for index in range(20):
        positions.append(put(store, cluster, positions[-1], {f"key-{index}": bytes(1000)}))
        assert list(store.changes(cluster, positions[-1]).entries) == []
    with pytest.raises(HistoryLost):
        store.changes(cluster, positions[5])
    with pytest.raises(HistoryLost):
        store.commit(cluster, a_commit(ORIGIN))
    assert len(values(store, cluster)) == 20


def test_the_log_always_keeps_what_retention_promises(url, connect, cluster):
    store, positions = connect(url, log_bytes=5000), [ORIGIN]
    for _ in range(20):
        positions.append(put(store, cluster, positions[-1], {"key": bytes(1000)}))
        assert [entry.position for entry in store.changes(cluster, positions[-6:][0]).entries] == positions[-6:][1:]


@pytest.mark.parametrize(("commits", "size"), [(1010, 1), (4, 3 * 2**20)], ids=["many commits", "large commits"])
def test_a_caller_far_behind_gets_every_change(store, cluster, commits, size):
    positions = [ORIGIN]
    for index in range(commits):
        write_set = ["x"] if index == commits - 1 else []
        positions.append(put(store, cluster, positions[-1], {"key": bytes(size)}, write_set=write_set))
    outcome = store.commit(cluster, a_commit(reads=["x"]))
    assert conflict_reason(outcome) is ConflictReason.CONFLICT_KEY
    for changes in (outcome.missed, store.changes(cluster, ORIGIN)):
        assert [entry.position for entry in changes.entries] == positions[1:]


def test_a_commit_of_20000_records(store, cluster):
    writes = {f"pod/{index}": b"%d" % index * 20 for index in range(20_000)}
    first = put(store, cluster, ORIGIN, writes, reads=writes, write_set=writes)
    assert values(store, cluster) == writes
    assert conflict_reason(store.commit(cluster, a_commit(reads=["pod/19999"]))) is ConflictReason.CONFLICT_KEY
    put(store, cluster, first, dict.fromkeys(list(writes)[1:]))
    assert list(values(store, cluster)) == ["pod/0"]


BAD_COMMITS = {
    "newline in a key": (lambda: a_commit(writes={"ok": b"", "a\nb": b""}), ValueError, r"key 'a\\nb'"),
    "NUL in a read": (lambda: a_commit(reads=["a\0"]), ValueError, r"conflict key 'a\\x00'"),
    "newline in the write set": (lambda: a_commit(write_set=["\n"]), ValueError, "conflict key"),
    "no identity": (lambda: Commit(ORIGIN, "", {}), ValueError, "identity"),
    "too many records": (
        lambda: a_commit(writes=dict.fromkeys(map(str, range(MAX_COMMIT_RECORDS + 1)))),
        TooLarge,
        "200,001 records",
    ),
    "too many bytes": (lambda: a_commit(writes={"key": bytes(MAX_COMMIT_BYTES)}), TooLarge, "bytes"),
}


@pytest.mark.parametrize(("build", "error", "text"), BAD_COMMITS.values(), ids=BAD_COMMITS.keys())
def test_a_bad_commit_writes_nothing(store, cluster, build, error, text):
    with pytest.raises(error, match=text):
        store.commit(cluster, build())
    assert store.load(cluster).position == ORIGIN


def test_a_closed_store_is_unavailable(store):
    store.ping()
    store.close()
    with pytest.raises(StoreUnavailable):
        store.ping()


def test_concurrent_writers_lose_no_update(url, connect, cluster):
    stores = [connect(url), connect(url)]

    def count(store):
        position, total, done = ORIGIN, 0, 0
        while done < 25:
            commit = a_commit(position, {"total": b"%d" % (total + 1)}, reads=["total"], write_set=["total"])
            outcome = store.commit(cluster, commit)
            if isinstance(outcome, Committed):
                position, total, done = outcome.position, total + 1, done + 1
            else:
                last = outcome.missed.entries[-1]
                position, total = last.position, int(last.writes["total"])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, stores * 2))
    assert store_state(stores[0], cluster) == (100, {"total": (100, b"100")})


def store_state(store, cluster):
    image = store.load(cluster)
    return image.position.revision, image.records


def replayed(entries):
    records = {}
    for entry in entries:
        records |= {key: (entry.position.revision, value) for key, value in entry.writes.items()}
    return {key: record for key, record in records.items() if record[1] is not None}


def test_a_load_during_writes_is_of_one_revision(url, connect, cluster):
    reader, writer, rng, stop = connect(url), connect(url), random.Random(1), threading.Event()
    start = put(writer, cluster, ORIGIN, dict.fromkeys(map(str, range(7000)), b"first"))

    def churn():
        position = start
        while not stop.is_set():
            writes = {str(rng.randrange(9000)): rng.choice([None, rng.randbytes(4)]) for _ in range(20)}
            position = put(writer, cluster, position, writes)

    with ThreadPoolExecutor(1) as pool:
        churning = pool.submit(churn)
        try:
            wait_until(lambda: reader.changes(cluster, start).entries)
            images = [reader.load(cluster) for _ in range(3)]
        finally:
            stop.set()
        churning.result()
    log = reader.changes(cluster, ORIGIN).entries
    for image in images:
        assert image.position == log[image.position.revision - 1].position
        assert image.records == replayed(log[: image.position.revision])


@pytest.mark.parametrize("seed", range(2))
def test_random_commits_follow_a_simple_model(store, cluster, seed):
    rng, names = random.Random(seed), "abcdefgh"
    log, commits, write_sets = [], [], []
    for _ in range(150):
        if commits and rng.random() < 0.15:
            index = rng.randrange(len(commits))
            assert store.commit(cluster, commits[index]).position == log[index].position
            continue
        behind = max(0, len(log) - rng.randrange(5))
        base = log[behind - 1].position if behind else ORIGIN
        writes = {key: rng.choice([None, rng.randbytes(3)]) for key in rng.sample(names, rng.randrange(4))}
        reads, write_set = rng.sample(names, rng.randrange(3)), rng.sample(names, rng.randrange(3))
        commit = a_commit(base, writes, reads=reads, write_set=write_set, exclusive=rng.random() < 0.1)
        conflicts = any(commit.exclusive or set(reads) & set(missed) for missed in write_sets[behind:])
        outcome = store.commit(cluster, commit)
        assert (conflict_reason(outcome), list(outcome.missed.entries)) == (
            ConflictReason.CONFLICT_KEY if conflicts else None,
            log[behind:],
        )
        if not conflicts:
            assert outcome.position[:2] == (len(log) + 1, commit.identity)
            log.append(LogEntry(outcome.position, commit.writes))
            commits.append(commit)
            write_sets.append(write_set)
        if rng.random() < 0.2:
            assert store_state(store, cluster) == (len(log), replayed(log))
    assert list(store.changes(cluster, ORIGIN).entries) == log


def test_a_commits_note_is_read_back_from_the_log(store, cluster):
    first = store.commit(cluster, Commit(ORIGIN, "a", {"k": b"1"}, write_set=["k"], note="größer")).position
    store.commit(cluster, Commit(first, "b", {"k": b"2"}, write_set=["k"]))
    assert [entry.note for entry in store.changes(cluster, ORIGIN).entries] == ["größer", ""]
