-- Format version 4: a cluster's members and leases. The column `uploading` of an actor now names the worker
-- that has its newest snapshot that is not in storage.

-- Set while a worker that it has left may still have its external volumes.
ALTER TABLE actors ADD COLUMN detaching TEXT;
CREATE INDEX actors_detaching ON actors (detaching) WHERE detaching IS NOT NULL;

CREATE TABLE members (
    uid TEXT PRIMARY KEY,
    atespace TEXT NOT NULL,
    name TEXT NOT NULL,
    version BIGINT NOT NULL,
    body BYTEA NOT NULL,
    UNIQUE (atespace, name)
);

CREATE TABLE leases (
    worker TEXT PRIMARY KEY,
    epoch BIGINT NOT NULL,
    -- Milliseconds, by the view `clock`.
    expiry BIGINT NOT NULL,
    -- 0 or 1.
    is_revoked BIGINT NOT NULL,
    report BYTEA NOT NULL,
    load BYTEA NOT NULL
);
