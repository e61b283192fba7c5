-- Join to the distinct keys.
SELECT o.channel, count(*) AS n FROM orders o JOIN (SELECT DISTINCT user_id FROM clicks) c ON c.user_id = o.user_id
GROUP BY o.channel ORDER BY o.channel
