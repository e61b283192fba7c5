SELECT count(*), sum(a.amount+b.latency) FROM events a JOIN events b ON a.event_id = b.event_id
