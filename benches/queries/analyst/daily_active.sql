-- Product: active users of each tenant on each day.
SELECT tenant, ts / 8000000 AS day, count(DISTINCT user_zipf) AS users
FROM events GROUP BY 1, 2 ORDER BY users DESC, 1, 2 LIMIT 10
