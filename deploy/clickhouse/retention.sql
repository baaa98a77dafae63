-- Run this wherever tables.sql ran. ClickHouse 18.16 has no TTL: there, drop a day from each table every night, as in
-- ALTER TABLE calls DROP PARTITION 20260131.

ALTER TABLE calls MODIFY TTL minute + INTERVAL 1 DAY;
ALTER TABLE intervals MODIFY TTL minute + INTERVAL 7 DAY;
ALTER TABLE steps MODIFY TTL minute + INTERVAL 30 DAY;
ALTER TABLE notes MODIFY TTL minute + INTERVAL 30 DAY;
ALTER TABLE processes MODIFY TTL minute + INTERVAL 30 DAY;
