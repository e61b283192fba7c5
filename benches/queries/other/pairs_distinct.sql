SELECT o.channel, count(DISTINCT c.channel) a, count(DISTINCT c.id) b FROM orders o JOIN clicks c USING (user_id) GROUP BY 1 ORDER BY 1
