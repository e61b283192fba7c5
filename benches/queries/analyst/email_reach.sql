-- Marketing: distinct addresses reached by each channel.
SELECT c.channel, count(DISTINCT u.email) AS reach, count(*) AS clicks
FROM clicks c JOIN users u ON c.user_hot = u.user_id GROUP BY c.channel ORDER BY c.channel
