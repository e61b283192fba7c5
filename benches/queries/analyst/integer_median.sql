-- Finance: the median payment of each tenant, in whole cents.
SELECT tenant, median(amount) AS typical, count(*) AS n FROM events GROUP BY tenant ORDER BY n DESC, tenant LIMIT 10
