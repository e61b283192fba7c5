SELECT count(*), max(n) FROM (SELECT channel, amount, ts%1000 z, count(*) n FROM clicks GROUP BY GROUPING SETS((channel),(amount),(ts%1000))) t
