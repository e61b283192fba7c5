SELECT u.score/900 g, count(DISTINCT u.email) a, count(DISTINCT u.country) b FROM events e JOIN users u ON u.user_id=e.user_flat GROUP BY 1 ORDER BY 1
