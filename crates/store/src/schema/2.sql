-- Format version 2: policies, secrets, tokens, signing keys, and the sizes that quotas count.

-- Named after its actor.
CREATE TABLE egress_policies (
    uid TEXT PRIMARY KEY,
    atespace TEXT NOT NULL,
    name TEXT NOT NULL,
    version BIGINT NOT NULL,
    body BYTEA NOT NULL,
    UNIQUE (atespace, name),
    FOREIGN KEY (atespace, name) REFERENCES actors (atespace, name) ON DELETE CASCADE
);

-- Named after its atespace. The global one has the name ''.
CREATE TABLE access_policies (
    uid TEXT PRIMARY KEY,
    atespace TEXT NOT NULL,
    name TEXT NOT NULL,
    version BIGINT NOT NULL,
    body BYTEA NOT NULL,
    governs TEXT UNIQUE REFERENCES atespaces (name) ON DELETE CASCADE,
    UNIQUE (atespace, name)
);

CREATE TABLE secrets (
    uid TEXT PRIMARY KEY,
    atespace TEXT NOT NULL REFERENCES atespaces (name),
    name TEXT NOT NULL,
    version BIGINT NOT NULL,
    body BYTEA NOT NULL,
    key_id TEXT NOT NULL,
    UNIQUE (atespace, name)
);

CREATE TABLE key_pools (
    uid TEXT PRIMARY KEY,
    atespace TEXT NOT NULL,
    name TEXT NOT NULL,
    version BIGINT NOT NULL,
    body BYTEA NOT NULL,
    key_id TEXT NOT NULL,
    UNIQUE (atespace, name)
);

CREATE TABLE tokens (
    uid TEXT PRIMARY KEY,
    atespace TEXT NOT NULL,
    name TEXT NOT NULL,
    version BIGINT NOT NULL,
    body BYTEA NOT NULL,
    user_id TEXT NOT NULL,
    -- Milliseconds, in 20 digits.
    expiry TEXT,
    UNIQUE (atespace, name)
);
CREATE INDEX tokens_by_user ON tokens (user_id, atespace, name);

-- An object counts against the atespace that wrote it, until no snapshot needs it.
CREATE TABLE object_sizes (
    uri TEXT PRIMARY KEY,
    atespace TEXT NOT NULL,
    bytes BIGINT NOT NULL
);
CREATE INDEX object_sizes_by_atespace ON object_sizes (atespace, bytes);
