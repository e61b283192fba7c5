SELECT amount % 100 AS g, count(DISTINCT amount % 7), count(*) FROM events GROUP BY 1 ORDER BY 1
