-- Retail: a star join of three tables.
SELECT u.country, o.channel, count(*) AS n, sum(e.amount) AS total
FROM events e JOIN users u ON e.user_hot = u.user_id JOIN orders o ON o.id = e.item_id / 7919
WHERE u.score > 100 GROUP BY 1, 2 ORDER BY total DESC, 1, 2 LIMIT 10
