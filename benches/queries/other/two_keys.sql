SELECT channel, amount % 50 AS b, count(*), avg(ts), min(id) FROM clicks GROUP BY 1,2 ORDER BY 1,2 LIMIT 5
