-- Salt by time range, and add the prefix sum of the preceding ranges.
WITH e AS (SELECT tenant, ts, amount, ts / 4000000 AS band FROM events),
bands AS (
  SELECT tenant, band, sum(total) OVER (PARTITION BY tenant ORDER BY band) - total AS before
  FROM (SELECT tenant, band, sum(amount) AS total FROM e GROUP BY 1, 2))
SELECT max(before + within) AS top, sum((before + within) % 1000) AS digest
FROM (SELECT tenant, band, sum(amount) OVER (PARTITION BY tenant, band ORDER BY ts) AS within FROM e) w
JOIN bands b ON w.tenant = b.tenant AND w.band = b.band
