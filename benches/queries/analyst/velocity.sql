-- Fraud: bursts of payments within a short time.
SELECT max(recent) AS burst, count(*) AS n FROM (
  SELECT count(*) OVER (PARTITION BY user_hot ORDER BY ts RANGE BETWEEN 1000 PRECEDING AND CURRENT ROW) AS recent FROM clicks) t
