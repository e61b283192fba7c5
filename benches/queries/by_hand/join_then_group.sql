-- Group by the distinct value too, which salts the hot user, and join last.
SELECT u.user_id, e.n, e.amount * u.score AS total, e.items, e.mean FROM (
  SELECT user_hot, sum(n) AS n, sum(amount) AS amount, count(item_id) AS items, sum(latency) / sum(n) AS mean
  FROM (SELECT user_hot, item_id, count(*) AS n, sum(amount) AS amount, sum(latency) AS latency FROM events GROUP BY 1, 2)
  GROUP BY 1) e
JOIN users u ON e.user_hot = u.user_id ORDER BY n DESC, u.user_id LIMIT 10
