-- Retail: each tenant's best-selling items.
SELECT count(*) AS n, sum(sold) AS total FROM (
  SELECT sold, rank() OVER (PARTITION BY tenant ORDER BY sold DESC) AS place
  FROM (SELECT tenant, item_id, sum(amount) AS sold FROM events GROUP BY 1, 2) s) t
WHERE place <= 5
