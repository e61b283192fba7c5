-- Aggregate each side by its key first.
SELECT o.channel, sum(o.n * c.n) AS n, sum(o.n * c.total) AS total
FROM (SELECT user_id, channel, count(*) AS n FROM orders GROUP BY 1, 2) o
JOIN (SELECT user_id, count(*) AS n, sum(amount) AS total FROM clicks GROUP BY 1) c ON o.user_id = c.user_id
GROUP BY o.channel ORDER BY o.channel
