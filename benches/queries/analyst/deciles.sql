-- Retail: spend by decile of customers.
SELECT decile, count(*) AS users, sum(spend) AS total FROM (
  SELECT spend, ntile(10) OVER (ORDER BY spend, user_zipf) AS decile
  FROM (SELECT user_zipf, sum(amount) AS spend FROM events GROUP BY user_zipf) s) t
GROUP BY decile ORDER BY decile
