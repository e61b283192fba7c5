-- Data engineering: the latest values of each key, using ordered aggregates.
SELECT count(*) AS n, sum(latest) AS total
FROM (SELECT user_hot, last_value(amount ORDER BY ts) AS latest FROM events GROUP BY user_hot) t
