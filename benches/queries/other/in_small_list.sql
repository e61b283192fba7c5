SELECT count(*) FROM events WHERE user_zipf IN (SELECT user_id FROM users WHERE score < 10)
