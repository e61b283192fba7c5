SELECT d.x, count(*), sum(e.latency) FROM events e JOIN (SELECT value AS k, value % 10 AS x FROM range(10000)) d ON e.amount = d.k GROUP BY 1 ORDER BY 1
