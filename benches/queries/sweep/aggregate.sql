SELECT count(*) AS groups, max(n) AS most, sum(items) AS items
FROM (SELECT k, count(*) AS n, count(DISTINCT v) AS items FROM facts GROUP BY k) t
