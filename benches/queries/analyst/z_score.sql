-- Monitoring: latencies three standard deviations above their tenant's mean.
SELECT count(*) AS outliers FROM (
  SELECT latency, avg(latency) OVER (PARTITION BY tenant) AS mean, stddev(latency) OVER (PARTITION BY tenant) AS deviation FROM events) t
WHERE latency > mean + 3 * deviation
