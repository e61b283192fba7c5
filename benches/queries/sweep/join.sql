SELECT count(*) AS n, sum(f.v * d.w) AS total FROM facts f JOIN dims d ON f.k = d.k
