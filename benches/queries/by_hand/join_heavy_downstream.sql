-- Salt the join, so that the downstream work is distributed across partitions.
SELECT count(*) AS n, max(md5(u.email || CAST(e.item_id AS VARCHAR))) AS top FROM events e
JOIN (SELECT user_id, email, salt FROM users, (VALUES (0), (1), (2), (3)) s(salt)) u
ON e.user_hot = u.user_id AND e.item_id % 4 = u.salt
