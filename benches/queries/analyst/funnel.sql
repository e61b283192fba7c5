-- Marketing: orders that follow a click on the same channel.
SELECT o.channel, count(*) AS converted FROM orders o
WHERE EXISTS (SELECT 1 FROM clicks c WHERE c.user_id = o.user_id AND c.channel = o.channel AND c.ts < o.ts)
GROUP BY o.channel ORDER BY o.channel
