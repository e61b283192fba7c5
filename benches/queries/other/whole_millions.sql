SELECT count(*) FROM (SELECT amount, avg(amount) OVER (PARTITION BY user_flat) m FROM events) WHERE amount > m
