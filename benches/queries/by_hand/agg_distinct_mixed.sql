-- Group by the distinct value too, which salts the hot groups.
SELECT user_zipf, count(item_id) AS items, CAST(sum(amount) AS DOUBLE) / sum(n) AS mean, sum(n) AS n
FROM (SELECT user_zipf, item_id, count(*) AS n, sum(amount) AS amount FROM events GROUP BY 1, 2)
GROUP BY user_zipf ORDER BY n DESC, user_zipf LIMIT 10
