CREATE VIEW clock AS SELECT (EXTRACT(EPOCH FROM clock_timestamp()) * 1000)::bigint AS now;

-- Nearly all actors are suspended, and nothing looks for those.
DROP INDEX actors_by_state;
CREATE INDEX actors_by_state ON actors (state) WHERE state <> 'ACTOR_STATE_SUSPENDED';
CREATE INDEX snapshots_by_key ON snapshots (key_id);
-- URIs are long, and `release_hold` needs an order among the snapshots that share one.
DROP INDEX objects_by_uri;
CREATE INDEX objects_by_uri ON objects (hashtextextended(uri, 0), left(snapshot_uid, 8));
-- Its columns fit that index and no other.
CREATE VIEW needs AS
SELECT hashtextextended(uri, 0) AS hash, left(snapshot_uid, 8) AS place, uri || '' AS uri FROM objects;
-- The tallies below do its work.
DROP INDEX object_sizes_by_atespace;
-- Records are not worth compressing, and each wake leaves dead entries in small indexes that are read often.
ALTER TABLE actors SET (toast_tuple_target = 8160, autovacuum_vacuum_scale_factor = 0.05);
ALTER TABLE garbage SET (vacuum_truncate = false);

-- Undoes the statement if the write that the rest depend on found no row.
CREATE FUNCTION or_stale(written bigint) RETURNS bigint LANGUAGE plpgsql AS $$ BEGIN
    IF written IS NULL THEN
        RAISE 'the record was changed meanwhile' USING ERRCODE = 'HB001';
    END IF;
    RETURN written;
END $$;

-- Two writers that release the last two holds must not each count on the other's. So a writer counts only on
-- a hold that it can pin: whoever deletes that one waits, and then sees this release. It pins the next
-- after its own, so the holders of a golden snapshot do not queue, and no one hold is pinned without end.
-- With nothing to pin, writers take turns and look again.
-- The same goes for the snapshots that need an object.
CREATE FUNCTION release_hold() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    needed text[];
    unneeded text[] := '{}';
    object text;
BEGIN
    PERFORM FROM holds WHERE snapshot_uid = OLD.snapshot_uid AND holder_uid > OLD.holder_uid
    ORDER BY holder_uid LIMIT 1 FOR KEY SHARE SKIP LOCKED;
    IF NOT FOUND THEN
        PERFORM FROM holds WHERE snapshot_uid = OLD.snapshot_uid LIMIT 1 FOR KEY SHARE SKIP LOCKED;
    END IF;
    IF FOUND THEN
        RETURN NULL;
    END IF;
    -- This also waits for a writer that is adding a hold.
    PERFORM FROM snapshots WHERE uid = OLD.snapshot_uid FOR UPDATE;
    DELETE FROM snapshots
    WHERE uid = OLD.snapshot_uid AND NOT EXISTS (SELECT FROM holds WHERE snapshot_uid = OLD.snapshot_uid);
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;

    WITH released AS (DELETE FROM objects WHERE snapshot_uid = OLD.snapshot_uid RETURNING uri)
    SELECT ARRAY(SELECT uri FROM released ORDER BY uri) INTO needed;
    FOREACH object IN ARRAY needed LOOP
        PERFORM FROM needs WHERE hash = hashtextextended(object, 0) AND uri = object
        AND place >= left(OLD.snapshot_uid, 8) ORDER BY place LIMIT 1 FOR KEY SHARE SKIP LOCKED;
        CONTINUE WHEN FOUND;
        PERFORM FROM needs WHERE hash = hashtextextended(object, 0) AND uri = object
        LIMIT 1 FOR KEY SHARE SKIP LOCKED;
        CONTINUE WHEN FOUND;
        PERFORM pg_advisory_xact_lock(1, hashtext(object));
        unneeded := unneeded || object;
    END LOOP;
    WITH collected AS (
        INSERT INTO garbage SELECT own FROM unnest(unneeded) own
        WHERE (SELECT 1 FROM needs WHERE hash = hashtextextended(own, 0) AND uri = own LIMIT 1) IS NULL
        ON CONFLICT DO NOTHING RETURNING uri
    )
    DELETE FROM object_sizes WHERE uri = ANY (ARRAY(SELECT uri FROM collected));
    RETURN NULL;
END $$;
CREATE TRIGGER hold_released AFTER DELETE ON holds FOR EACH ROW EXECUTE FUNCTION release_hold();

-- What quotas count, as sums over an atespace's rows. A writer takes any row that is free, or adds one, so
-- none waits, and there are as many rows as there have been writers at once.
CREATE TABLE tallies (
    atespace TEXT NOT NULL,
    id BIGINT GENERATED ALWAYS AS IDENTITY,
    actors BIGINT NOT NULL,
    bytes BIGINT NOT NULL,
    PRIMARY KEY (atespace, id)
) WITH (fillfactor = 20);

CREATE FUNCTION tally(owner text, more_actors bigint, more_bytes bigint) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    UPDATE tallies SET actors = actors + more_actors, bytes = bytes + more_bytes
    WHERE atespace = owner AND id = (SELECT id FROM tallies WHERE atespace = owner LIMIT 1 FOR UPDATE SKIP LOCKED);
    IF NOT FOUND THEN
        INSERT INTO tallies VALUES (owner, DEFAULT, more_actors, more_bytes);
    END IF;
END $$;

CREATE FUNCTION tally_actors() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    PERFORM tally(atespace, COUNT(*) * TG_ARGV[0]::bigint, 0) FROM changed GROUP BY atespace;
    RETURN NULL;
END $$;
CREATE TRIGGER actors_added AFTER INSERT ON actors REFERENCING NEW TABLE AS changed
    EXECUTE FUNCTION tally_actors('1');
CREATE TRIGGER actors_removed AFTER DELETE ON actors REFERENCING OLD TABLE AS changed
    EXECUTE FUNCTION tally_actors('-1');

CREATE FUNCTION tally_bytes() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    PERFORM tally(atespace, 0, SUM(bytes)::bigint * TG_ARGV[0]::bigint) FROM changed GROUP BY atespace;
    RETURN NULL;
END $$;
CREATE TRIGGER sizes_added AFTER INSERT ON object_sizes REFERENCING NEW TABLE AS changed
    EXECUTE FUNCTION tally_bytes('1');
CREATE TRIGGER sizes_removed AFTER DELETE ON object_sizes REFERENCING OLD TABLE AS changed
    EXECUTE FUNCTION tally_bytes('-1');

CREATE FUNCTION forget_tallies() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    DELETE FROM tallies WHERE atespace = OLD.name AND (SELECT SUM(bytes) FROM tallies WHERE atespace = OLD.name) = 0;
    RETURN NULL;
END $$;
CREATE TRIGGER atespace_deleted AFTER DELETE ON atespaces FOR EACH ROW EXECUTE FUNCTION forget_tallies();
