SELECT count(*), max(b.score) FROM users a JOIN users b ON a.email = b.email
