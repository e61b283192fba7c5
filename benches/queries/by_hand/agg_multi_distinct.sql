-- One DISTINCT in each aggregate, which DataFusion turns into a grouping by its value.
SELECT i.tenant, items, sessions FROM (SELECT tenant, count(DISTINCT item_id) AS items FROM events GROUP BY 1) i
JOIN (SELECT tenant, count(DISTINCT session_id) AS sessions FROM events GROUP BY 1) s ON i.tenant = s.tenant
ORDER BY items DESC, i.tenant LIMIT 10
