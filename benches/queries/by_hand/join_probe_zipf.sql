-- Aggregate the large side first.
SELECT u.country, sum(e.n) AS n, sum(e.amount * u.score) AS total
FROM (SELECT user_zipf, count(*) AS n, sum(amount) AS amount FROM events GROUP BY 1) e
JOIN users u ON e.user_zipf = u.user_id GROUP BY u.country ORDER BY total DESC, u.country LIMIT 10
