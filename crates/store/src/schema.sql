-- Format version 1. A body is a CRC-32 (little-endian) and then a protobuf message; the other columns
-- repeat what queries and constraints need of it. A global resource has the atespace ''.

CREATE TABLE atespaces (
    uid TEXT PRIMARY KEY,
    atespace TEXT NOT NULL,
    name TEXT NOT NULL UNIQUE,
    version BIGINT NOT NULL,
    body BYTEA NOT NULL,
    UNIQUE (atespace, name)
);

-- A deleted template gives up its atespace and name, and stays for as long as an actor refers to it.
CREATE TABLE templates (
    uid TEXT PRIMARY KEY,
    atespace TEXT REFERENCES atespaces (name),
    name TEXT,
    version BIGINT NOT NULL,
    body BYTEA NOT NULL,
    state TEXT NOT NULL,
    UNIQUE (atespace, name)
);
CREATE INDEX templates_by_state ON templates (state);

CREATE TABLE actors (
    uid TEXT PRIMARY KEY,
    atespace TEXT NOT NULL REFERENCES atespaces (name),
    name TEXT NOT NULL,
    version BIGINT NOT NULL,
    body BYTEA NOT NULL,
    state TEXT NOT NULL,
    template_uid TEXT NOT NULL REFERENCES templates (uid),
    snapshot_template_uid TEXT REFERENCES templates (uid),
    worker TEXT,
    UNIQUE (atespace, name)
);
CREATE INDEX actors_by_state ON actors (state);
CREATE INDEX actors_by_template ON actors (template_uid);
CREATE INDEX actors_by_snapshot_template ON actors (snapshot_template_uid);
CREATE INDEX actors_by_worker ON actors (worker, atespace, name) WHERE worker IS NOT NULL;

CREATE TABLE workers (
    uid TEXT PRIMARY KEY,
    atespace TEXT NOT NULL,
    name TEXT NOT NULL,
    version BIGINT NOT NULL,
    body BYTEA NOT NULL,
    UNIQUE (atespace, name)
);

-- Stored objects that no record owns any more.
CREATE TABLE garbage (uri TEXT PRIMARY KEY);
