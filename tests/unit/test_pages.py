"""An export's pages must read as SQLite reads them, or else be left to SQLite."""

import random
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support import unpack

from stepsight.readers import database
from stepsight.readers.database import Database
from stepsight.readers.pages import NotPlain, Pages

EDGES = [0, 1, *(sign * 2**bits + step for bits in range(1, 63) for sign in (1, -1) for step in (-1, 0))]
EDGES += [2**63 - 1, -(2**63)]
COLUMNS = ["start", "{end}", "{absent}"]


def made(before="", after="", columns="start, other, end", count=3000):
    dice = random.Random(0)
    others = [None, 0.5, "text", b"blob" * 14, *EDGES[:4]]
    rows = [(dice.choice(EDGES), dice.choice(others), dice.choice([None, *EDGES])) for _ in range(count)]
    with closing(sqlite3.connect("made.sqlite")) as db:
        db.executescript(f"{before}; create table t ({columns})")
        db.executemany("insert or ignore into t (start, other, end) values (?, ?, ?)", rows)
        db.executescript(after)
    return Database(Path("made.sqlite"))


def by_sqlite(db, where=""):
    return [list(row) for row in db.rows("t", ", ".join(f"cast({each} as integer)" for each in COLUMNS), where)]


@pytest.fixture
def no_queries(monkeypatch):
    monkeypatch.setattr(database, "BATCH_BYTES", 2**13)
    monkeypatch.delattr(Database, "_from_queries")


PLAIN = {
    "usual": {},
    "empty": {"count": 0},
    "one-page": {"count": 3},
    "deep": {"before": "pragma page_size = 512", "count": 20_000},
    "large-pages": {"before": "pragma page_size = 65536", "count": 9000},
    "pointer-maps": {"before": "pragma page_size = 512; pragma auto_vacuum = full"},
    "edited": {"after": "delete from t where rowid % 3; update t set other = 1.5; insert into t select * from t"},
    "far-rowids": {"after": "update t set rowid = rowid << 40"},
    "long-rows": {"columns": "a default '" + "a" * 57 + "', b default '" + "b" * 57 + "', start, other, end"},
    "computed": {"columns": "twice as (other * 2), start, other, end"},
}
OTHER = {
    "float": {"after": "update t set end = 2.5 where rowid = 2000"},
    "text": {"after": "update t set start = '12' where rowid = 2000"},
    "long-text": {"after": f"update t set other = '{'a' * 58}' where rowid = 2000"},
    "overflow": {"after": "update t set other = zeroblob(9000) where rowid = 2000"},
    "added-column": {"after": "alter table t add column absent default 7"},
    "negative-rowid": {"after": "update t set rowid = -1 where rowid = 2000"},
    "rowid-alias": {"columns": "start, other, end integer primary key", "count": 20},
    "stored": {"columns": "twice as (other * 2) stored, start, other, end"},
    "wide": {"columns": "start, other, end, " + ", ".join(f"c{each}" for each in range(125))},
    "capitals": {"columns": "START, other, end"},
}


@pytest.mark.parametrize("kind", PLAIN)
def test_plain_rows_need_no_query(kind, no_queries):
    db = made(**PLAIN[kind])
    assert db.integers("t", COLUMNS).T.tolist() == by_sqlite(db)


@pytest.mark.parametrize("kind", OTHER)
def test_other_rows_are_left_to_sqlite(kind):
    db = made(**OTHER[kind])
    assert db.integers("t", COLUMNS).T.tolist() == by_sqlite(db)


@pytest.mark.parametrize("after", ["", "delete from t where end is null"], ids=["queries", "pages"])
def test_spans_leave_out_what_ends_before_it_starts(after):
    db = made(after=after)
    assert db.spans("t", ["start", "end", "{absent}"]).T.tolist() == by_sqlite(db, "end >= start")


def test_null_is_refused_in_a_column_without_braces():
    with pytest.raises(ValueError, match="lacks some values"):
        made().integers("t", ["start", "end"])


@pytest.mark.parametrize("kind", ["RUNTIME", "KERNEL", "MEMCPY", "MEMSET"])
def test_a_real_export_needs_no_query(kind, no_queries):
    db, table = Database(unpack("gpt-bf16.sqlite")), f"CUPTI_ACTIVITY_KIND_{kind}"
    assert list(map(tuple, db.spans(table, ["start", "end"]).T)) == db.rows(table, "start, end")


def test_a_tree_that_loops_is_left_to_sqlite():
    made()
    content = bytearray(Path("made.sqlite").read_bytes())
    content[4096 + 3 : 4096 + 5], content[4096 + 8 : 4096 + 12] = bytes(2), (2).to_bytes(4, "big")  # Its only child.
    Path("made.sqlite").write_bytes(content)
    with pytest.raises(NotPlain):
        Pages(Path("made.sqlite")).leaves(2)
