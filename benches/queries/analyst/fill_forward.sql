-- Sensors: carry the last known value forward.
SELECT count(known) AS n, max(known) AS top FROM (
  SELECT last_value(referrer) IGNORE NULLS OVER (PARTITION BY tenant ORDER BY ts) AS known FROM events WHERE event_id < 4000000) t
