SELECT * FROM (SELECT tenant, event_id, row_number() OVER (PARTITION BY tenant ORDER BY latency DESC, event_id) r FROM events) t WHERE r<=3 ORDER BY tenant, r
