SELECT count(*), sum(e.amount) FROM events e JOIN orders o ON e.event_id = o.id
