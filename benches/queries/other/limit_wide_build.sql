SELECT count(email) FROM (SELECT u.email FROM events e JOIN users u ON u.user_id = e.user_flat LIMIT 5) t
