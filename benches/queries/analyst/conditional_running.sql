-- Operations: a running count of slow requests.
SELECT max(slow) AS most FROM (
  SELECT count(*) FILTER (WHERE latency > 100) OVER (PARTITION BY tenant ORDER BY ts) AS slow FROM events WHERE event_id < 4000000) t
