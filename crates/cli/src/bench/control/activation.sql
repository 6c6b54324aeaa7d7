-- For pgbench: the reads and writes that the control plane makes for one activation. It takes no claims,
-- and writes each record back as it found it. Its actors are those with odd numbers.
\set number :first + 2 * (:client_id + :clients * random(0, :each - 1)) + 1

-- ResumeActor
SELECT *, :actors || uid || '/snapshots/' || old AS old_uri, :actors || uid || '/snapshots/' || new AS uri FROM (
    SELECT uid, version, body, template_uid AS template,
        lpad(to_hex((:number + 7919 * version) * 2654435761 % 4294967296), 8, '0') || substr(uid, 9) AS old,
        lpad(to_hex((:number + 7919 * (version + 5)) * 2654435761 % 4294967296), 8, '0') || substr(uid, 9) AS new
    FROM actors WHERE atespace = :atespace AND name = 'actor-' || :number
) actor \gset
SELECT body AS key, key_id, runsc, guest FROM snapshots WHERE uid = :old \gset
UPDATE actors SET version = version + 1, body = :body, state = 'ACTOR_STATE_RESUMING', worker = 'pgbench'
    WHERE uid = :uid AND version = :version;
UPDATE actors SET version = version + 1, body = :body, state = 'ACTOR_STATE_RUNNING'
    WHERE uid = :uid AND version = :version + 1;

-- SuspendActor
SELECT body FROM actors WHERE atespace = :atespace AND name = 'actor-' || :number;
UPDATE actors SET version = version + 1, body = :body, state = 'ACTOR_STATE_SUSPENDING'
    WHERE uid = :uid AND version = :version + 2;
SELECT body FROM snapshots WHERE uid = :old;
WITH actor AS (
    UPDATE actors SET version = version + 1, body = :body, state = 'ACTOR_STATE_SUSPENDED', worker = NULL,
        uploading = 'pgbench'
    WHERE uid = :uid AND version = :version + 3 RETURNING version
), snapshot AS (
    INSERT INTO snapshots VALUES (:new, :template, :key_id, :runsc, :guest, :key)
), needs AS (
    INSERT INTO objects VALUES
        (:new, :golden_uri || '/manifest'), (:new, :golden_uri || '/pack-0'), (:new, :golden_uri || '/pack-1'),
        (:new, :uri || '/manifest'), (:new, :uri || '/pack-0'), (:new, :uri || '/pack-1')
), sizes AS (
    INSERT INTO object_sizes VALUES (:uri || '/manifest', :atespace, :bytes),
        (:uri || '/pack-0', :atespace, :bytes), (:uri || '/pack-1', :atespace, :bytes)
), hold AS (
    INSERT INTO holds VALUES (:new, :uid)
)
SELECT or_stale((TABLE actor));

-- The upload, which frees the snapshot before
SELECT body FROM snapshots WHERE uid = :new;
SELECT body FROM actors WHERE atespace = :atespace AND name = 'actor-' || :number;
WITH actor AS (
    UPDATE actors SET version = version + 1, body = :body, uploading = NULL
    WHERE uid = :uid AND version = :version + 4 RETURNING version
), release AS (
    DELETE FROM holds WHERE snapshot_uid = :old AND holder_uid = :uid
)
SELECT or_stale((TABLE actor));
DELETE FROM garbage WHERE uri IN (:old_uri || '/manifest', :old_uri || '/pack-0', :old_uri || '/pack-1');
