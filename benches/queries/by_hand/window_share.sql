-- Aggregate, and then join.
SELECT count(*) AS n FROM events e JOIN (SELECT tenant, avg(amount) AS mean FROM events GROUP BY 1) m
ON e.tenant = m.tenant WHERE e.amount > m.mean
