SELECT tenant, count(DISTINCT user_flat) FROM events GROUP BY 1 ORDER BY 1 LIMIT 5
