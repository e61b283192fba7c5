SELECT count(*), sum(n) FROM (SELECT tenant, amount/1000 b, count(*) n, avg(latency) FROM events GROUP BY CUBE (tenant, amount/1000)) t
