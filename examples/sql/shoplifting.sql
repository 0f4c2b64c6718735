-- An item leaves the store, and was not paid for in the hour before, nor in the ten seconds after.
-- While a till is out of reach the row stays provisional, however long that is.
SELECT e.tag_id, e.door, e._time AS left_at
FROM exits e
WHERE NOT EXISTS (
    SELECT * FROM purchases p
    WHERE p.tag_id = e.tag_id AND p._time BETWEEN e._time - INTERVAL '1 hour' AND e._time + INTERVAL '10 sec'
);
