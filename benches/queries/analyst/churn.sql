-- Product: users who clicked and never ordered.
SELECT count(*) AS n FROM (SELECT user_hot FROM clicks EXCEPT SELECT user_hot FROM orders) t
