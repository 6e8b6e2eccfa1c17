import json
import pickle
import threading
import tracemalloc
from itertools import islice

import numpy as np
import pytest
import torch

from loaders import shards as module
from loaders.ahead import ahead
from loaders.shards import Position, ShardError, Shards
from tests.servers import wait_for
from training.examples import padded


def values(rows):
    return [row.value.tolist() if row.is_tokens else row.value for row in rows]


@pytest.fixture
def mixed(tmp_path):
    """One shard of each kind, and the rows that they hold."""
    (tmp_path / "1.jsonl").write_bytes(b'\xef\xbb\xbf{"text": "a\xe2\x80\xa8b"}\r\n\r\n  \n"c"\r\n{"n": 3}')
    np.save(tmp_path / "2.npy", np.array([[1, 2, 3], [4, -100, -100], [-1, 5, 6]], np.int32))
    np.save(tmp_path / "3.npy", np.arange(7, dtype=">u2"))
    torch.save(torch.tensor([[7, 8], [9, 10]]), tmp_path / "4.pt")
    torch.save(["d", "e", torch.tensor([11])], tmp_path / "10.pt")
    (tmp_path / "notes.txt").write_text("not data")
    rows = [{"text": "a\u2028b"}, "c", {"n": 3}, [1, 2, 3], [4], [5, 6], [0, 1, 2, 3], [4, 5, 6], [7, 8], [9, 10]]
    return Shards([tmp_path], row_tokens=4), [*rows, "d", "e", [11]]


def test_every_kind_of_shard_is_read_in_the_order_of_its_number(mixed, tmp_path):
    shards, expected = mixed
    assert values(shards.rows()) == expected
    assert [row.number for row in shards.rows()][:4] == [1, 4, 5, 1]
    assert values(Shards([tmp_path / "*.npy"]).rows()) == [*expected[3:6], list(range(7))]


def test_reading_resumes_after_any_row_and_cycles(mixed):
    shards, expected = mixed
    for done, row in enumerate(islice(shards.rows(cycle=True), 2 * len(expected)), 1):
        saved = Position(*json.loads(json.dumps(row.after)))
        assert values(islice(shards.rows(saved, cycle=True), 15)) == (expected * 4)[done : done + 15]
        assert done > len(expected) or values(shards.rows(saved)) == expected[done:]


class Trap:
    def __reduce__(self):
        return print, ("ran",)


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.jsonl", lambda path: None, "is missing"),
        ("a.jsonl", lambda path: path.write_text("\ufeff\r\n\n"), "is empty"),
        ("a.jsonl", lambda path: path.write_text("{}\n", "utf-16"), "UTF-16"),
        ("a.npy", lambda path: path.touch(), "is empty"),
        ("a.npy", lambda path: np.save(path, np.zeros((0, 4), int)), "is empty"),
        ("a.npy", lambda path: np.save(path, np.zeros(4)), "not token ids"),
        ("a.npy", lambda path: np.save(path, np.array([Trap()])), "Cannot read"),
        ("a.npy", lambda path: (np.save(path, np.arange(99)), path.write_bytes(path.read_bytes()[:-8])), "Cannot read"),
        ("a.pt", lambda path: torch.save([], path), "is empty"),
        ("a.pt", lambda path: torch.save({"a": torch.ones(1)}, path), "holds a dict"),
        ("a.pt", lambda path: torch.save([Trap()], path), "not a plain tensor"),
        ("a.pt", lambda path: path.write_bytes(pickle.dumps(Trap(), 2)), "not a plain tensor"),
    ],
)
def test_a_bad_shard_is_refused_by_name_before_any_row_is_read(tmp_path, capsys, name, write, message):
    (good := tmp_path / "good.jsonl").write_text("{}\n")
    write(tmp_path / name)
    with pytest.raises(ShardError, match=message) as refusal:
        Shards([good, tmp_path / name])
    assert name in str(refusal.value)
    assert not capsys.readouterr().out


def test_a_malformed_row_names_its_line_and_spoils_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "LINE_LIMIT", 5000)
    (path := tmp_path / "a.jsonl").write_bytes(b'1\n\n{"a":\n"\xff"\n%s\n"%s"\n2\n' % (b"[" * 4000, b"x" * 20000))
    first, *bad, last = Shards([path]).rows()
    assert (first.value, last.value, last.number) == (1, 2, 7)
    for number, row, cause in zip(range(3, 7), bad, ("JSON", "UTF-8", "nested", "limit"), strict=True):
        assert str(row.error(row.problem)).startswith(f"{path}, row {number}: ")
        assert cause in row.problem


def test_the_next_shard_is_read_in_the_background_and_its_error_reaches_the_caller(tmp_path, monkeypatch):
    for name in "abc":
        np.save(tmp_path / f"{name}.npy", np.ones((300, 2), int))
    shards, readers, items = Shards([tmp_path]), {}, module._items

    def watched(path, *arguments):
        yield from items(path, *arguments)
        readers[path.stem] = threading.current_thread()

    monkeypatch.setattr(module, "_items", watched)
    (tmp_path / "c.npy").unlink()
    rows = shards.rows()
    next(rows)
    assert wait_for(lambda: readers.get("b"), 10) is not threading.current_thread()
    assert len(list(islice(rows, 599))) == 599
    with pytest.raises(ShardError, match=r"c\.npy"):
        next(rows)


def test_a_reader_that_is_left_ends_its_thread():
    threads = []
    made = ahead(iter(lambda: threads.append(threading.current_thread()) or 1, None), 1)
    next(made)
    wait_for(lambda: len(threads) == 3, 10)
    made.close()
    threads[0].join(10)
    assert not threads[0].is_alive()


@pytest.mark.parametrize("name", ["a.jsonl", "a.npy"])
def test_a_shard_is_never_loaded(tmp_path, name):
    if name == "a.npy":
        np.save(tmp_path / name, np.ones((2048, 4096), np.int64))
    else:
        (tmp_path / name).write_text((json.dumps("x" * 32768) + "\n") * 2048)
    tracemalloc.start()
    try:
        assert sum(1 for _ in Shards([tmp_path / name]).rows()) == 2048
        assert tracemalloc.get_traced_memory()[1] < 20 << 20  # of 64 MiB
    finally:
        tracemalloc.stop()


def test_rows_are_padded_into_a_batch_on_the_device():
    rows = [np.array([1, 2, 3]), np.array([4])]
    assert padded(rows, -1, torch.device("cpu")).tolist() == [[1, 2, 3], [4, -1, -1]]
    assert padded(rows, -1, torch.device("meta")).is_meta
