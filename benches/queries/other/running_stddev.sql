SELECT count(*) FROM (SELECT latency, stddev(latency) OVER (PARTITION BY tenant ORDER BY ts) s FROM events WHERE event_id%4=0) t WHERE latency>3*s
