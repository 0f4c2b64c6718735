-- CSAVA: clean, smooth, arbitrate, validate and analyze. It follows section 3.2 of Franklin et al., "Design
-- Considerations for High Fan-in Systems: The HiFi Approach" (CIDR 2005), whose names and syntax it keeps.

-- Clean, at each reader: weak reads are noise.
CREATE VIEW cleaned_rfid_stream AS
(SELECT receptor_id, tag_id
 FROM rfid_stream rs
 WHERE read_strength >= 5);

-- Smooth: a tag is present if it has enough recent reads. Each door counts its reads, and its parents add the counts.
CREATE VIEW smoothed_rfid_stream AS
(SELECT receptor_id, tag_id
 FROM cleaned_rfid_stream [range by '5 sec', slide by '1 sec']
 GROUP BY receptor_id, tag_id
 HAVING count(*) >= 3);

-- Arbitrate: a tag that several readers report belongs to the reader that sees it most, or to each of them in a tie.
CREATE VIEW arbitrated_rfid_stream AS
(SELECT receptor_id, tag_id
 FROM smoothed_rfid_stream rs [range by '10 sec', slide by '10 sec']
 GROUP BY receptor_id, tag_id
 HAVING count(*) >= ALL
   (SELECT count(*)
    FROM smoothed_rfid_stream [range by '10 sec', slide by '10 sec']
    WHERE tag_id = rs.tag_id
    GROUP BY receptor_id));

-- The paper counts in the same SELECT that arbitrates. That SELECT also groups by tag, so each of its counts is 1.
-- The paper's text asks for the products at each reader, which takes this second step.
CREATE VIEW product_counts AS
(SELECT receptor_id, count(distinct tag_id) AS products
 FROM arbitrated_rfid_stream
 GROUP BY receptor_id);

-- Validate, against the expected stock. A reader that sees nothing has no row, hence the outer join.
CREATE TABLE expected_stock (receptor_id, warehouse, products) AS
VALUES ('door-1', 'springfield', 3), ('door-2', 'springfield', 2), ('door-3', 'shelbyville', 3);

CREATE VIEW validated_counts AS
(SELECT e.warehouse, e.receptor_id, e.products AS expected, coalesce(c.products, 0) AS seen
 FROM expected_stock e LEFT JOIN product_counts c ON c.receptor_id = e.receptor_id);

-- Analyze, at headquarters: which warehouse is furthest short.
SELECT warehouse, sum(seen) AS seen, sum(expected - seen) AS short
FROM validated_counts
GROUP BY warehouse
ORDER BY short DESC;
