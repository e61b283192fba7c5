SELECT count(*) FROM (SELECT DISTINCT email FROM users)
