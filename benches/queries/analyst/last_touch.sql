-- Marketing: the last click before each order.
SELECT count(*) AS n, sum(wait) AS total FROM (
  SELECT o.id, o.ts - max(c.ts) AS wait FROM orders o JOIN clicks c ON c.user_id = o.user_id AND c.ts <= o.ts
  GROUP BY o.id, o.ts) t
