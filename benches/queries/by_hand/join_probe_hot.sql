-- Standard salting: four salts, with the other side replicated for each.
SELECT u.country, count(*) AS n, sum(e.amount * u.score) AS total FROM events e
JOIN (SELECT user_id, country, score, salt FROM users, (VALUES (0), (1), (2), (3)) s(salt)) u
ON e.user_hot = u.user_id AND e.amount % 4 = u.salt
GROUP BY u.country ORDER BY total DESC, u.country LIMIT 10
