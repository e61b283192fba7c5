-- Web analytics: sessions of each user, split at long gaps.
SELECT count(*) AS sessions, max(events) AS longest FROM (
  SELECT user_zipf, session, count(*) AS events FROM (
    SELECT user_zipf, sum(starts) OVER (PARTITION BY user_zipf ORDER BY ts) AS session FROM (
      SELECT user_zipf, ts, CASE WHEN ts - lag(ts) OVER (PARTITION BY user_zipf ORDER BY ts) <= 500 THEN 0 ELSE 1 END AS starts
      FROM events) gaps) numbered
  GROUP BY user_zipf, session) t
