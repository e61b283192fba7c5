-- Finance: the highest running balance, in decimals.
SELECT max(balance) AS peak FROM (
  SELECT sum(CAST(amount - 5000 AS DECIMAL(12, 2))) OVER (PARTITION BY user_hot ORDER BY ts, id) AS balance FROM clicks) t
