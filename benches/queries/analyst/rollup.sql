-- Retail: buyers with subtotals.
SELECT channel, amount / 1000 AS band, count(DISTINCT user_hot) AS buyers, sum(amount) AS total
FROM clicks GROUP BY ROLLUP (channel, amount / 1000) ORDER BY total DESC, 1, 2 LIMIT 10
