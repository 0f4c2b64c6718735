#!/usr/bin/env python3
"""Copies a named circuit into PostgreSQL, each line exactly once, however often either side is killed.

Rows and the position that they reach are committed in one transaction. The node is told only afterwards, and a new run
begins from the position in the database, not from the last acknowledgement.
"""

import argparse
import json
from collections import defaultdict
from urllib.parse import quote

import psycopg
from psycopg.rows import TupleRow

from api import Line, follow, request

SETUP = """
-- An acknowledgement frees the node's copy, so a commit must be on disk by then.
SET synchronous_commit = on;

CREATE TABLE IF NOT EXISTS positions (circuit uuid PRIMARY KEY, line_offset bigint NOT NULL, log text);
CREATE TABLE IF NOT EXISTS readings (
    circuit uuid, line_offset bigint, producer text, topic text, epoch text, seq bigint,
    time timestamptz, type text, data jsonb, line text NOT NULL, PRIMARY KEY (circuit, line_offset));
CREATE TABLE IF NOT EXISTS notices (
    circuit uuid, line_offset bigint, notice text, producer text, lost bigint,
    line text NOT NULL, PRIMARY KEY (circuit, line_offset));

-- Casts to the type of `result`. What PostgreSQL cannot hold, such as a NUL in jsonb or the year 0, becomes null
-- instead of stopping every run at the same line. The column `line` still has it.
CREATE FUNCTION pg_temp.or_null(source text, INOUT result anyelement) LANGUAGE plpgsql AS $$
BEGIN
    result := source;
EXCEPTION WHEN data_exception OR program_limit_exceeded THEN
    result := NULL;
END $$;
"""
ADD_READING = """
INSERT INTO readings VALUES (
    %(circuit)s, %(offset)s, %(producer)s, %(topic)s, %(epoch)s, %(seq)s, pg_temp.or_null(%(time)s, NULL::timestamptz),
    coalesce(%(type)s, 'json'), pg_temp.or_null(%(line)s, NULL::jsonb) -> 'data', %(line)s)
"""
ADD_NOTICE = "INSERT INTO notices VALUES (%(circuit)s, %(offset)s, %(notice)s, %(producer)s, %(lost)s, %(line)s)"
SAVE_POSITION = """
INSERT INTO positions VALUES (%s, %s, %s)
ON CONFLICT (circuit) DO UPDATE SET line_offset = excluded.line_offset, log = excluded.log
"""


def store(database: psycopg.Connection[TupleRow], circuit: str, lines: list[Line]) -> None:
    """Commits the lines and the position after them, all or none."""
    # A key that a line lacks is null.
    rows = [defaultdict(lambda: None, line.fields, circuit=circuit, line=line.text) for line in lines]
    with database.transaction(), database.cursor() as cursor:
        cursor.executemany(ADD_READING, [row for row in rows if not row["notice"]])
        cursor.executemany(ADD_NOTICE, [row for row in rows if row["notice"]])
        cursor.execute(SAVE_POSITION, [circuit, lines[-1].fields["offset"], lines[-1].log])


def copy(database: psycopg.Connection[TupleRow], name: str) -> None:
    """Returns once the circuit is complete. A circuit without `until` never completes."""
    # Use the id, because a new circuit with the same name counts its offsets from 1 again.
    circuit = request("GET", f"circuits/{quote(name, safe='')}")["id"]
    route = f"circuits/{circuit}"
    # Waits for any other run to end, such as a killed run whose last commit is still in progress.
    database.execute("SELECT pg_advisory_lock(hashtextextended(%s, 0))", [circuit])
    database.execute(SETUP)
    while True:
        saved = database.execute("SELECT line_offset, log FROM positions WHERE circuit = %s", [circuit]).fetchone()
        offset, headers = (saved[0], {"Hourglass-Log": saved[1]}) if saved else (0, {})
        # The last run may have died between its commit and its acknowledgement.
        request("POST", f"{route}/ack", json.dumps({"offset": offset}), headers)
        shown = request("GET", route)
        if shown["state"] == "complete" and shown["last_offset"] == offset:
            return
        for lines in follow(f"{route}/items?after={offset}", headers):
            store(database, circuit, lines)
            ack = json.dumps({"offset": lines[-1].fields["offset"]})
            request("POST", f"{route}/ack", ack, {"Hourglass-Log": lines[-1].log})


def main() -> None:
    parser = argparse.ArgumentParser(description="Copies a named circuit into PostgreSQL, each line exactly once.")
    parser.add_argument("circuit", help="the name of a circuit that is open, and that nothing else acknowledges")
    parser.add_argument("database", nargs="?", default="", help="a connection string; by default, PGHOST and the rest")
    arguments = parser.parse_args()
    with psycopg.connect(arguments.database, autocommit=True, client_encoding="UTF8") as database:
        copy(database, arguments.circuit)


if __name__ == "__main__":
    main()
