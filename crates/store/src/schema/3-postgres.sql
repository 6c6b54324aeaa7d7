-- Format version 3: idempotency keys, the journal of changes to actors, and actors' own events.

ALTER TABLE actors ADD COLUMN launch_key TEXT;
CREATE UNIQUE INDEX actors_by_launch_key ON actors (atespace, launch_key) WHERE launch_key IS NOT NULL;

-- A revision is the last one plus the size of the body, which makes keeping 64 MiB a matter of subtraction.
CREATE TABLE changes (
    revision BIGINT PRIMARY KEY,
    -- A hibernal.v1.ChangeKind.
    kind BIGINT NOT NULL,
    atespace TEXT NOT NULL,
    name TEXT NOT NULL,
    body BYTEA NOT NULL
) WITH (toast_tuple_target = 8160, vacuum_truncate = false);
CREATE VIEW last_change AS SELECT COALESCE(MAX(revision), 1) AS revision FROM changes;

-- Writers that took revisions themselves would have to commit one at a time. So they leave their changes
-- here, and `stamp_changes` numbers those that have been committed.
CREATE TABLE unstamped_changes (
    id BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    kind BIGINT NOT NULL,
    atespace TEXT NOT NULL,
    name TEXT NOT NULL,
    body BYTEA NOT NULL
) WITH (toast_tuple_target = 8160, vacuum_truncate = false);

CREATE FUNCTION note_change() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    IF TG_OP = 'DELETE' THEN
        INSERT INTO unstamped_changes VALUES (DEFAULT, 3, OLD.atespace, OLD.name, OLD.body);
    ELSE
        INSERT INTO unstamped_changes
        VALUES (DEFAULT, CASE TG_OP WHEN 'INSERT' THEN 1 ELSE 2 END, NEW.atespace, NEW.name, NEW.body);
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER actor_changed AFTER INSERT OR UPDATE OR DELETE ON actors
    FOR EACH ROW EXECUTE FUNCTION note_change();

-- Returns how many it stamped. A change that followed another's commit has the higher id, so their order holds.
CREATE FUNCTION stamp_changes(most bigint, has_written boolean) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    kept CONSTANT bigint := 67108864;
    previous bigint;
    newest bigint;
    stamped bigint := 0;
BEGIN
    IF EXISTS (SELECT FROM unstamped_changes) THEN
        PERFORM pg_advisory_xact_lock(0, 1);
        SELECT revision INTO previous FROM last_change;
        WITH taken AS (
            DELETE FROM unstamped_changes
            WHERE id <= (SELECT MAX(id) FROM (SELECT id FROM unstamped_changes ORDER BY id LIMIT most) oldest)
            RETURNING *
        ), added AS (
            INSERT INTO changes
            SELECT previous + SUM(LENGTH(body)) OVER (ORDER BY id), kind, atespace, name, body FROM taken
            RETURNING revision
        )
        SELECT COUNT(*), MAX(revision) INTO stamped, newest FROM added;
        DELETE FROM changes WHERE revision > previous - kept AND revision <= newest - kept;
    END IF;
    IF stamped > 0 OR has_written THEN
        NOTIFY hibernal_writes;
    END IF;
    RETURN stamped;
END $$;

CREATE TABLE events (
    actor_uid TEXT NOT NULL REFERENCES actors (uid) ON DELETE CASCADE,
    id BIGINT NOT NULL,
    body BYTEA NOT NULL,
    PRIMARY KEY (actor_uid, id)
);

CREATE FUNCTION forget_events() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    DELETE FROM events WHERE actor_uid = NEW.actor_uid AND id = NEW.id - 1000;
    RETURN NULL;
END $$;
CREATE TRIGGER event_added AFTER INSERT ON events FOR EACH ROW EXECUTE FUNCTION forget_events();
