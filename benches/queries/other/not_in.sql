SELECT count(*) FROM events WHERE user_zipf NOT IN (SELECT user_id FROM orders)
