-- Aggregate the side with the hot key first.
SELECT o.channel, sum(o.n) AS n, sum(o.amount * e.amount) AS total
FROM (SELECT user_hot, channel, count(*) AS n, sum(amount) AS amount FROM orders GROUP BY 1, 2) o
JOIN events e ON o.user_hot = e.user_flat GROUP BY o.channel ORDER BY o.channel
