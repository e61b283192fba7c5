SELECT ts % 200000 AS g, sum(amount) s FROM events GROUP BY 1 ORDER BY 1 LIMIT 5
