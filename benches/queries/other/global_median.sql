SELECT median(latency), count(DISTINCT item_id), count(*) FROM events
