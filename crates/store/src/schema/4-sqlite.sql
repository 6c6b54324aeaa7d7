CREATE VIEW clock AS SELECT CAST(unixepoch('subsec') * 1000 AS INTEGER) AS now;

CREATE TRIGGER hold_released AFTER DELETE ON holds
WHEN NOT EXISTS (SELECT 1 FROM holds WHERE snapshot_uid = OLD.snapshot_uid) BEGIN
    DELETE FROM snapshots WHERE uid = OLD.snapshot_uid;
    DELETE FROM objects WHERE snapshot_uid = OLD.snapshot_uid;
END;
CREATE TRIGGER object_released AFTER DELETE ON objects
WHEN NOT EXISTS (SELECT 1 FROM objects WHERE uri = OLD.uri) BEGIN
    INSERT INTO garbage VALUES (OLD.uri) ON CONFLICT DO NOTHING;
    DELETE FROM object_sizes WHERE uri = OLD.uri;
END;

CREATE TRIGGER event_added AFTER INSERT ON events BEGIN
    DELETE FROM events WHERE actor_uid = NEW.actor_uid AND id <= NEW.id - 1000;
END;
