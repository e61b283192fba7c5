SELECT amount, sum(latency), count(*) FROM events GROUP BY 1 ORDER BY 1 LIMIT 5
