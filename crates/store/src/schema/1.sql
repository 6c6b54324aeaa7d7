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

-- A deleted template gives up its atespace and name, and stays for as long as an actor or a snapshot refers to it.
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
    worker TEXT,
    -- Set while it has a snapshot that is not in storage.
    uploading TEXT,
    -- When its policy next has something to do while it is not running: milliseconds, in 20 digits.
    due TEXT,
    UNIQUE (atespace, name)
);
CREATE INDEX actors_by_state ON actors (state);
CREATE INDEX actors_by_template ON actors (template_uid);
CREATE INDEX actors_uploading ON actors (uploading) WHERE uploading IS NOT NULL;
CREATE INDEX actors_due ON actors (due) WHERE due IS NOT NULL;
CREATE INDEX actors_by_worker ON actors (worker, atespace, name) WHERE worker IS NOT NULL;

CREATE TABLE workers (
    uid TEXT PRIMARY KEY,
    atespace TEXT NOT NULL,
    name TEXT NOT NULL,
    version BIGINT NOT NULL,
    body BYTEA NOT NULL,
    UNIQUE (atespace, name)
);

CREATE TABLE tags (
    uid TEXT PRIMARY KEY,
    atespace TEXT NOT NULL REFERENCES atespaces (name),
    name TEXT NOT NULL,
    version BIGINT NOT NULL,
    body BYTEA NOT NULL,
    UNIQUE (atespace, name)
);

-- A snapshot lives while a record holds it, and an object while a snapshot needs it.
CREATE TABLE snapshots (
    uid TEXT PRIMARY KEY,
    -- NULL for a golden snapshot, which its template holds.
    template_uid TEXT REFERENCES templates (uid),
    key_id TEXT NOT NULL,
    runsc TEXT,
    guest TEXT,
    body BYTEA NOT NULL
);
CREATE INDEX snapshots_by_template ON snapshots (template_uid);

CREATE TABLE holds (
    snapshot_uid TEXT NOT NULL REFERENCES snapshots (uid),
    holder_uid TEXT NOT NULL,
    PRIMARY KEY (snapshot_uid, holder_uid)
);

CREATE TABLE objects (
    snapshot_uid TEXT NOT NULL,
    uri TEXT NOT NULL,
    PRIMARY KEY (snapshot_uid, uri)
);
CREATE INDEX objects_by_uri ON objects (uri);

-- Objects that no snapshot needs any more.
CREATE TABLE garbage (uri TEXT PRIMARY KEY);
