SELECT count(*), sum(a.amount+b.amount) FROM events a JOIN clicks b ON a.event_id = b.id
