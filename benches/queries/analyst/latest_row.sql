-- Data engineering: the latest row of each key.
SELECT count(*) AS n, sum(amount) AS total
FROM (SELECT amount, row_number() OVER (PARTITION BY user_hot ORDER BY ts DESC) AS age FROM events) t WHERE age = 1
