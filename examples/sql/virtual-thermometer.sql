-- A virtual device: run this at a gateway whose motes publish on `motes`, and other providers see three streams in place
-- of that topic. Readings have `mote_id`, `temperature` and `humidity`.
--
--   hourglass query --file virtual-thermometer.sql

-- Readings from a mote that is not listed here are not corrected.
CREATE OR REPLACE TABLE thermometer_calibration (mote_id, gain, bias, calibrated_on) AS
VALUES (1, 1.0, 0.0, '2010-07-10'), (2, 1.0, 0.05, '2010-07-10');

-- Clean and calibrate. A reading outside what the sensor can measure is kept for counting, with no value.
CREATE OR REPLACE VIEW thermometer_readings AS
SELECT r.mote_id,
       CASE WHEN r.temperature BETWEEN -40 AND 123 AND r.humidity BETWEEN 0 AND 100
            THEN r.temperature * coalesce(c.gain, 1) + coalesce(c.bias, 0) END AS celsius,
       c.calibrated_on
FROM motes r LEFT JOIN thermometer_calibration c ON c.mote_id = r.mote_id;

-- Smooth.
CREATE OR REPLACE EXPORTED VIEW "thermometer/data" AS
SELECT mote_id, round(avg(celsius), 2) AS celsius
FROM thermometer_readings [RANGE BY '1 min', SLIDE BY '30 sec']
WHERE celsius IS NOT NULL
GROUP BY mote_id;

-- How far each value can be trusted. Air does not change by a degree in a minute.
CREATE OR REPLACE EXPORTED VIEW "thermometer/quality" AS
SELECT mote_id, count(celsius) AS used, count(*) - count(celsius) AS rejected, round(stddev(celsius), 3) AS spread,
       max(celsius) - min(celsius) > 1 AS suspect
FROM thermometer_readings [RANGE BY '1 min', SLIDE BY '30 sec']
GROUP BY mote_id;

-- What each value was made from.
CREATE OR REPLACE EXPORTED VIEW "thermometer/lineage" AS
SELECT mote_id, _producer AS source, min(_time) AS first_reading, max(_time) AS last_reading, calibrated_on
FROM thermometer_readings [RANGE BY '1 min', SLIDE BY '30 sec']
WHERE celsius IS NOT NULL
GROUP BY mote_id, _producer, calibrated_on;
