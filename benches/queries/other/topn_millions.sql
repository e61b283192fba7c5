SELECT count(*), sum(amount) FROM (SELECT amount, row_number() OVER (PARTITION BY user_flat ORDER BY ts DESC) r FROM events) WHERE r = 1
