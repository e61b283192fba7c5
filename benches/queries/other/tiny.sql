SELECT x, count(*) FROM (SELECT value % 10 x FROM range(1000)) a JOIN range(10) b ON a.x = b.value GROUP BY 1 ORDER BY 1
