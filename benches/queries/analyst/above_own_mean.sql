-- Fraud: payments far above their user's mean.
SELECT count(*) AS n FROM events e
WHERE amount > (SELECT 1.9 * avg(amount) FROM events own WHERE own.user_zipf = e.user_zipf)
