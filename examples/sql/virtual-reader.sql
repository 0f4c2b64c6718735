-- A virtual device over an RFID reader with several antennas, whose reads on `reads` have `antenna` and `rssi` in dBm.
-- Each producer is one tag. Other providers learn which antenna a tag is nearest, and never see a read.

-- What each antenna loses in its cable, in dB.
CREATE OR REPLACE TABLE reader_calibration (antenna, loss) AS VALUES (1, 0), (2, 0), (3, 0.5), (4, 0);

-- Clean and calibrate.
CREATE OR REPLACE VIEW reader_reads AS
SELECT r.antenna, CASE WHEN r.rssi BETWEEN -68 AND 0 THEN r.rssi + c.loss END AS rssi
FROM reads r JOIN reader_calibration c ON c.antenna = r.antenna;

-- Smooth.
CREATE OR REPLACE VIEW reader_sightings AS
SELECT _producer AS tag, antenna, count(rssi) AS used, count(*) AS heard, avg(rssi) AS rssi,
       min(_time) AS first_read, max(_time) AS last_read
FROM reader_reads [RANGE BY '10 sec', SLIDE BY '5 sec']
GROUP BY _producer, antenna;

CREATE OR REPLACE EXPORTED VIEW "reader/data" AS
SELECT tag, antenna, round(rssi, 1) AS rssi
FROM reader_sightings s
WHERE used >= 2 AND antenna = (SELECT antenna FROM reader_sightings WHERE tag = s.tag ORDER BY used DESC, antenna LIMIT 1);

CREATE OR REPLACE EXPORTED VIEW "reader/quality" AS
SELECT tag, sum(used) AS used, sum(heard - used) AS rejected, round(1.0 * max(used) / sum(used), 2) AS agreement
FROM reader_sightings
GROUP BY tag;

CREATE OR REPLACE EXPORTED VIEW "reader/lineage" AS
SELECT tag, antenna, used, first_read, last_read FROM reader_sightings;
