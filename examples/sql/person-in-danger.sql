-- A fire and a person in the same room within ten seconds. The row is given as soon as the second of the two is heard of.
SELECT p.person, f.room
FROM fires f JOIN people p ON p.room = f.room AND abs(p._time - f._time) <= INTERVAL '10 sec';
