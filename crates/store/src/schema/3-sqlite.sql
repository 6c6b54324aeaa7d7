-- Format version 3: idempotency keys, the journal of changes to actors, and actors' own events.

ALTER TABLE actors ADD COLUMN launch_key TEXT;
CREATE UNIQUE INDEX actors_by_launch_key ON actors (atespace, launch_key) WHERE launch_key IS NOT NULL;

-- Triggers fill it, so that no write is missed and a wake pays for no more round trips. A revision is the
-- last one plus the size of the body, which makes keeping 64 MiB a matter of subtraction.
CREATE TABLE changes (
    revision INTEGER PRIMARY KEY,
    -- A hibernal.v1.ChangeKind.
    kind INTEGER NOT NULL,
    atespace TEXT NOT NULL,
    name TEXT NOT NULL,
    body BYTEA NOT NULL
);
CREATE VIEW last_change AS SELECT COALESCE(MAX(revision), 1) AS revision FROM changes;

CREATE TRIGGER actor_created AFTER INSERT ON actors BEGIN
    INSERT INTO changes SELECT revision + LENGTH(NEW.body), 1, NEW.atespace, NEW.name, NEW.body FROM last_change;
END;
CREATE TRIGGER actor_updated AFTER UPDATE ON actors BEGIN
    INSERT INTO changes SELECT revision + LENGTH(NEW.body), 2, NEW.atespace, NEW.name, NEW.body FROM last_change;
END;
CREATE TRIGGER actor_deleted AFTER DELETE ON actors BEGIN
    INSERT INTO changes SELECT revision + LENGTH(OLD.body), 3, OLD.atespace, OLD.name, OLD.body FROM last_change;
END;
CREATE TRIGGER change_added AFTER INSERT ON changes BEGIN
    DELETE FROM changes WHERE revision <= NEW.revision - 67108864;
END;

CREATE TABLE events (
    actor_uid TEXT NOT NULL REFERENCES actors (uid) ON DELETE CASCADE,
    id BIGINT NOT NULL,
    body BYTEA NOT NULL,
    PRIMARY KEY (actor_uid, id)
);
