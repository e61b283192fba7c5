SELECT max(running) AS top, sum(running % 1000) AS digest
FROM (SELECT sum(v) OVER (PARTITION BY k ORDER BY t) AS running FROM facts) t
