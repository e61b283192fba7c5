-- Monitoring: latency quantiles by the user's country.
SELECT u.country, count(*) AS n, median(e.latency) AS p50, count(DISTINCT e.tenant) AS tenants
FROM events e JOIN users u ON e.user_zipf = u.user_id GROUP BY u.country ORDER BY n DESC, u.country LIMIT 10
