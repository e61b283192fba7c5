-- Add a time bucket to the key. A click can match orders in its own bucket and in the next.
SELECT o.channel, count(*) AS n, sum(abs(o.amount - c.amount)) AS gap FROM orders o
JOIN (SELECT user_id, ts, amount, ts / 500000 + step AS band FROM clicks, (VALUES (0), (1)) s(step)) c
ON o.user_id = c.user_id AND o.ts / 500000 = c.band AND c.ts BETWEEN o.ts - 500000 AND o.ts
GROUP BY o.channel ORDER BY o.channel
