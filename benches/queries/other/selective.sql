SELECT count(*), sum(e.amount) FROM events e JOIN (SELECT * FROM orders WHERE id < 500000 AND amount < 100) o ON e.event_id = o.id
