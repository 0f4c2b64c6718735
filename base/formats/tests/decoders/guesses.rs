//! A file's format, from its name and its content.

use hourglass_formats::Format;
use hourglass_formats::Format::{Csv, Json, JsonLines, Lines, Senml, Xml};

#[test]
fn the_content_tells_what_the_name_leaves_open() {
    let logged = format!("Logger 7\nWard 3\nMarch\ntime state temp\n{}", "08:00 ok 21.5\n".repeat(9));
    for (names, start, format) in [
        ("a.txt a.LOG a.dat a", "Reading# Mote-ID Humidity\n1\t3\t46.82\n", Csv),
        ("a.txt a.log", "when;site\n25-Dec-2026;Boston\n", Csv),
        ("a.txt a.log", &logged, Csv),
        ("a.txt a.log a.dat", "0,0.27,1\n0.5,0.28,1\n", Csv),
        ("a.txt a.log a.json a.jsonl", "{\"a\":1}\n{\"a\":2}\n", JsonLines),
        ("a.txt", "time,temp\ns,C\n1,2\n3,4\n", Csv),
        ("a.log", "2026-12-25 08:00:00 up\n2026-12-25 08:00:01 down\n", Lines),
        ("a.json", "[1,2]\n[3,4]\n", JsonLines),
        ("a.json", "[{\"a\":1}]\n[{\"a\":2}]\n", Json),
        ("a.json", "{\"a\":1}\n{\n\"a\":2}\n", Json),
        ("a.json a.jsonl a.txt", "[\n{\"a\":1},\n{\"a\":2}]", Json),
        ("a.json a.jsonl a.txt", "[{\"a\":1},{\"a\":2}]\n", Json),
        ("a.json a.txt a a.senml", r#"[{"bn":"a:","n":"b","v":1},{"n":"c","v"#, Senml),
        ("a.json", r#"[{"n":"urn:dev:ow:1","u":"Cel","v":1}]"#, Senml),
        ("a.json", r#"[{"n":"a","t":1,"v":1}]"#, Json),
        ("a.json", r#"[{"bn":"a","v":1,"site":"b"}]"#, Json),
        ("a.txt", "<a/>\n<a/>\n", Xml),
        ("a.txt", "<ann> hello\n<bob> hi\n", Lines),
        ("a.txt", "{draft} notes\nmore\n", Lines),
        ("a.txt a.log", "Dear Ann, hello\nWe have 3, 4\nor more of them.\nYours\nBob\n", Lines),
        ("a.txt a.log", "2026-12-25 08:00:00,123 INFO up\n2026-12-25 08:00:01,456 INFO down\n", Lines),
        ("a.txt a.log", "link up\nretry 3\nretry 4\n", Lines),
        ("a.txt", "", Lines),
    ] {
        for name in names.split(' ') {
            assert_eq!(Format::guess(Some(name), start.as_bytes()), format, "{name}: {start}");
        }
    }
}
