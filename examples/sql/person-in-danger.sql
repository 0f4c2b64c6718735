-- A fire and a person in the same room within ten seconds. The row comes as soon as both readings have arrived.
SELECT p.person, f.room
FROM fires f JOIN people p ON p.room = f.room AND abs(p._time - f._time) <= INTERVAL '10 sec';
