SELECT count(*) FROM (SELECT e.ts FROM events e JOIN users u ON e.user_flat = u.user_id LIMIT 10)
