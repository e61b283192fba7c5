-- A key has another channel unless its min and max channel both equal the order's.
SELECT o.channel, count(*) AS n FROM orders o
LEFT JOIN (SELECT user_id, min(channel) AS low, max(channel) AS high FROM clicks GROUP BY 1) c ON c.user_id = o.user_id
WHERE c.user_id IS NULL OR (c.low = o.channel AND c.high = o.channel)
GROUP BY o.channel ORDER BY o.channel
