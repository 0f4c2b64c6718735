//! What an XPath matches, and what it refuses.

use hourglass_expr::*;
use hourglass_model::*;

use crate::{assert_refused, on_small_stack};

const ITEM: &str = r#"<?xml version="1.0"?><v xmlns="urn:v" xmlns:e="urn:e" ward="3"><spo2>88</spo2><r k="a">1</r><r k="b">2</r>
    <g><r>4</r></g><note> a &amp;  <![CDATA[<b>]]>&#33;</note><e:div>5</e:div></v>"#;

fn matches(path: &str) -> bool {
    XPath::parse(path).unwrap_or_else(|error| panic!("{}: {error}", excerpt(path))).matches(ITEM.as_bytes())
}

#[test]
fn paths_and_comparisons_follow_the_standard() {
    for path in [
        "/",
        "/v",
        "v/spo2",
        "/v/spo2 < 90",
        "/v[@ward=3 and spo2<90]",
        "//r = 2",
        "//r != 2",
        "//r[2]/@k = 'b'",
        "count(//r[1]) = 2",
        "(//r)[last()] = 4",
        "/v/r[position() > 1][1] = 2",
        "sum(//r) = 7",
        "count(/v/*) = 6",
        "count(/v/@*) = 1",
        "//@k = \"a\"",
        "//g/r/../../spo2/text() = '88'",
        "count(//r | //g/r | //g) = 4",
        "//spo2[. mod 10 = 8]",
        "//spo2 div 2 - -1 = 45",
        "1 + 2 * 3 = 7",
        "normalize-space(//note) = 'a & <b>!'",
        "count(//note/text()) = 1",
        "contains(//note, '<b>')",
        "//*[starts-with(name(), 'e:')] = 5",
        "//*[local-name() = 'div']",
        "//e:*",
        "string-length(//spo2) = 2",
        "not(//gone)",
        "//gone = false()",
        "string(1 div 0) = 'Infinity'",
        "string(2.0) = '2'",
        "number('x') != number('x')",
        "round(-2.5) = -2",
        "floor(1.5) + ceiling(1.5) = 3",
        "boolean('0') and true()",
        "//r < //spo2",
        "//r[number() = 4]",
        "count(//g//node()) = 2",
    ] {
        assert!(matches(path), "{path}");
    }
    for path in [
        "spo2",
        "/..",
        "//gone != 1",
        "//gone = //gone",
        "//r > 4",
        "//note > 0",
        "//r[3]",
        "'1e1' = 10",
        "''",
        "0",
        "//ward",
    ] {
        assert!(!matches(path), "{path}");
    }
}

#[test]
fn what_is_outside_the_subset_is_refused_by_name() {
    for (path, wanted) in [
        ("//a/ancestor::b", "character 5: the axis `ancestor::`"),
        ("translate(a, 'b', 'c')", "`translate`"),
        ("a/comment()", "`comment()`"),
        ("a = $b", "variables"),
        ("a[1", "expected `]`"),
        ("count(1)", "takes a path"),
        ("a AND b", "`and`"),
        ("", "found the end"),
    ] {
        assert_refused(XPath::parse(path), wanted);
    }
}

#[test]
fn only_well_formed_xml_items_match() {
    let filter = Filter::XPath(XPath::parse("true()").unwrap());
    let passes = |kind, payload: &str| {
        let payload = payload.as_bytes();
        let predicates = &Predicates::new();
        filter.matches(&ItemView { kind, payload, time: Timestamp::default(), producer: "", predicates })
    };
    assert!(passes(PayloadKind::Xml, "<a/>"));
    assert!(!passes(PayloadKind::Text, "<a/>"));
    assert!(!passes(PayloadKind::Xml, "<a>"));
    assert!(!passes(PayloadKind::Xml, "<!DOCTYPE a [<!ENTITY e 'x'>]><a>&e;</a>"));
}

#[test]
fn long_deep_and_explosive_paths_are_answered_on_a_small_stack() {
    on_small_stack(|| {
        assert!(matches(&format!("1{}", " and 1".repeat(20_000))));
        assert!(matches(&format!("{}1", "-".repeat(20_000))));
        assert!(matches(&format!("{}1{}", "/v[".repeat(64), "]".repeat(64))));
        assert_refused(XPath::parse(&"(".repeat(100_000)), "nested");
        // Evaluation runs out of steps, and the item then passes.
        assert!(matches(&format!("{}0{}", "//*[".repeat(30), "]".repeat(30))));
        let deep = format!("{}x{}", "<a>".repeat(20_000), "</a>".repeat(20_000));
        assert!(XPath::parse("//a/text() = 'x'").unwrap().matches(deep.as_bytes()));
    });
}
