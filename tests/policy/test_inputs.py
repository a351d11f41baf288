"""Heads and embeddings, as they are saved."""

import base64
import json

import numpy as np
import pytest

from headcheck.impl.heads import load_linear_head
from headcheck.recipes.policy.embeddings import holds_embeddings, read_embeddings
from headcheck.recipes.policy.head import read_head
from headcheck.support.errors import UsageError

ROWS = np.array([[0.5, -1, 2], [3, 0.25, -8], [1, 1, 0], [0, 0, 7]])


def reply(rows=ROWS, order=None, first=0, encode=np.ndarray.tolist, **more):
    data = [{"embedding": encode(rows[i]), "index": first + i} for i in order or range(len(rows))]
    return {"object": "list", "data": data, "model": "m", "usage": {"total_tokens": 4}} | more


def as_base64(row):
    return base64.b64encode(row.astype("<f4").tobytes()).decode()


def lines(*replies, indent=None):
    return "".join(json.dumps(one, indent=indent) + "\n" for one in replies)


HALVES = reply(ROWS[:2], [1, 0]), reply(ROWS[2:], [1, 0])
SAVED = {
    "one reply": lines(reply()),
    "out of order": lines(reply(order=[2, 0, 3, 1])),
    "base64": lines(reply(order=[3, 2, 1, 0], encode=as_base64)),
    "a list": lines(HALVES),
    "JSON Lines": lines(*HALVES),
    "appended and indented": lines(*HALVES, indent=2).replace("\n", "\r\n"),
    "counted through": lines(HALVES[0], reply(ROWS[2:], [1, 0], first=2)),
    "index 1.0": lines(reply(order=[1, 0, 3, 2], first=0.0)),
    "no index": lines(reply(data=[{"embedding": row} for row in ROWS.tolist()])),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_replies_give_the_rows_in_the_order_of_the_requests(tmp_path, text, encoding):
    (path := tmp_path / "replies").write_bytes(text.encode(encoding))
    found = read_embeddings(path, None)
    assert (found.rows.tolist(), found.model, holds_embeddings(path)) == (ROWS.tolist(), "m", True)


REFUSED = {
    "empty": ("", "no embeddings"),
    "cut short": (lines(*HALVES)[:-20], "cut short"),
    "two models": (lines(reply(), reply(model="n")), "reply 2: its model is 'n'"),
    "two sizes": (lines(reply(), reply(ROWS[:, :2])), "reply 2: an embedding has 2 entries"),
    "an error": (lines(reply(), {"error": {"message": "rate limit"}}), "reply 2: .*rate limit"),
    "an index twice": (lines(reply(order=[0, 1, 1, 3])), "each number from 0 to 3"),
    "an item lost": (lines(reply(order=[1, 2, 3])), "each number from 0 to 2"),
    "NaN": (lines(reply(ROWS + np.array([[0], [0], [np.nan], [0]]))), "embedding 3: holds NaN"),
    "null": (lines(reply(encode=lambda _: [1, None])), "list of numbers"),
    "booleans": (lines(reply(encode=lambda _: [True, False])), "list of numbers"),
    "for each token": (lines(reply(encode=lambda _: [[1.0], [2.0]])), "list of numbers"),
    "bad base64": (lines(reply(encode=lambda _: "AAA=")), "base64 of float32"),
    "texts": (lines({"text": "hello"}), "not a /v1/embeddings reply"),
}


@pytest.mark.parametrize(("text", "words"), REFUSED.values(), ids=REFUSED)
def test_bad_replies_are_refused_by_place_and_cause(tmp_path, text, words):
    (path := tmp_path / "replies.json").write_text(text)
    with pytest.raises(UsageError, match=f"replies.json.*{words}"):
        read_embeddings(path, None)


def test_texts_that_speak_of_replies_are_texts(tmp_path):
    (path := tmp_path / "texts.jsonl").write_text(lines({"text": lines(reply())}))
    assert not holds_embeddings(path)


@pytest.mark.parametrize("array", [ROWS.astype("f2"), ROWS.astype(">f4"), np.asfortranarray(ROWS), ROWS[1]])
def test_an_array_of_any_float_type_and_order(tmp_path, array):
    np.save(path := tmp_path / "e.npy", array)
    assert read_embeddings(path, None).rows.tolist() == np.atleast_2d(array).tolist()


class Marks:
    """Unpickling this writes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_pickle_is_never_loaded(tmp_path):
    objects = np.array([Marks(tmp_path / "loaded")])
    np.save(tmp_path / "objects.npy", objects)
    objects.dump(tmp_path / "pickle.npy")
    np.savez(tmp_path / "archive.npz", objects)
    for name in ("objects.npy", "pickle.npy", "archive.npz"):
        with pytest.raises(UsageError, match="never loaded"):
            read_embeddings(tmp_path / name, None)
    assert not (tmp_path / "loaded").exists()


@pytest.mark.parametrize("array", [ROWS[None], ROWS[:0], ROWS.astype(complex), ROWS.astype(str), ROWS > 0])
def test_other_arrays_are_refused(tmp_path, array):
    np.save(path := tmp_path / "e.npy", array)
    with pytest.raises(UsageError, match=r"e\.npy: holds .* of shape"):
        read_embeddings(path, None)


def test_an_array_that_claims_more_than_it_holds_is_refused(tmp_path):
    with (path := tmp_path / "e.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f8", "fortran_order": False, "shape": (10**9, 999)}
        )
    with pytest.raises(UsageError, match="cut short"):
        read_embeddings(path, None)


def test_a_head_reads_as_the_reference_reads_it(write_head):
    path = write_head(dim=16.0, metrics={"auc": 0.9})
    path.write_text(path.read_text(), encoding="utf-16")
    np.testing.assert_equal(read_head(path), load_linear_head(path))


@pytest.mark.parametrize(
    "changes",
    [{"dim": 3}, {"b": [0]}, {"b": [0, float("nan")]}, {"b": [0, 10**400]}, {"threshold": 2}, {"extra": 1}],
    ids=lambda changes: str(changes)[:20],
)
def test_a_head_is_refused_where_the_reference_refuses_it(write_head, changes):
    path = write_head(**changes)
    with pytest.raises(ValueError):
        load_linear_head(path)
    with pytest.raises(UsageError, match=r"my head\.json: not an exported head"):
        read_head(path)
