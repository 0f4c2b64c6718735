//! Reading HCDL: what is valid, and the position and message of each error.

use hourglass_expr::Condition;
use hourglass_hcdl::*;
use hourglass_model::*;

use crate::{assert_refused, on_small_stack};

/// The dispatch circuit of the Hourglass paper, with the `/` that closes its producer too early.
pub const DISPATCH: &str = r#"<circuit>
<consumer endpoint="192.168.0.1:16800">
<operator topic="BostonEMSDispatch">
<outschema v="bems:dispatchDecision1.0"/>
<inschema0 v="bems:hospitalAvail1.0"/>
<producer topic="BostonHospAvail"
endpoint="192.168.15.4:16800"/>
<outschema v="bems:hospitalAvail1.0"/>
</producer>
<predicate company="HMSAmbulance"/>
</operator>
</consumer>
</circuit>"#;

pub const ALERTS: &str = r#"<circuit lease="10m" priority="alert" from="start" notify="true">
  <consumer>
    <filter id="low" where="spo2 &lt; 90" at="amb-7">
      <producer topic="vitals" wait="true">
        <predicate company="H&amp;S"/>
        <predicate where="crew &gt;= 2 AND town IN ('Cambridge', 'Boston')"/>
      </producer>
    </filter>
  </consumer>
</circuit>"#;

fn parse(text: &str) -> Result<Circuit, Diagnostics> {
    Circuit::parse(text, &HcdlLimits::default())
}

fn consuming(inputs: &str) -> Result<Circuit, Diagnostics> {
    parse(&format!("<circuit><consumer>\n{inputs}\n</consumer></circuit>"))
}

#[test]
fn a_producer_closed_twice_is_one_error_that_names_both_lines() {
    assert_eq!(
        parse(DISPATCH).unwrap_err().render("dispatch.xml", DISPATCH),
        "dispatch.xml:9:1: `</producer>` closes an element that `/>` already closed on line 7; remove that `/`\n  |\n9 | </producer>\n  | ^"
    );
}

#[test]
fn the_dispatch_circuit_is_valid_without_its_stray_slash() {
    let circuit = parse(&DISPATCH.replace("16800\"/>", "16800\">")).unwrap();
    assert_eq!(circuit.realization(), Realization::Partial);
    let operator = &circuit.consumer.inputs[0];
    assert_eq!(operator.kind.selector().unwrap().conditions[0].to_string(), "company=\"HMSAmbulance\"");
    assert_eq!(operator.inputs[0].outschema.as_ref(), Some(&operator.inschemas[&0]));
    assert_eq!(operator.inputs[0].position, Position { line: 6, column: 1 });
}

#[test]
fn a_circuit_is_realized_once_each_service_has_an_endpoint() {
    assert_eq!(consuming("<producer topic='t'/>").unwrap().realization(), Realization::Unrealized);
    let bound = "<circuit><consumer endpoint='a'><buffer><producer endpoint='b/c'/></buffer></consumer></circuit>";
    assert_eq!(parse(bound).unwrap().realization(), Realization::Full);
}

#[test]
fn a_file_as_people_save_it_gives_the_same_circuit() {
    let clean = parse(ALERTS).unwrap();
    assert_eq!(clean.to_string(), ALERTS);
    for text in [
        format!("\u{feff}<?xml version=\"1.0\"?>\r\n<!-- a -- b -->\r\n{}\r\n\r\n", ALERTS.replace('\n', "\r\n")),
        ALERTS.replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&"),
        ALERTS.replace("&lt;", "&#x3C;").replace("\"vitals\"", "'vit&#97;ls'").replace("\"true\"", " \"TRUE\""),
        ALERTS.replace("<circuit", "<circuit xmlns=\"urn:hcdl\" delivery=\"lossless\""),
    ] {
        assert_eq!(parse(&text).as_ref(), Ok(&clean), "{text}");
    }
}

#[test]
fn every_error_is_reported_in_one_pass() {
    let text = "<circuit leese='1m' priority='high'>\r\n<consumer>\r\n<filtre>\r\n<producer topic='é' wait='yes'/></filtre>\r\n\
                <filter where='a &lt; 1 AND avg(b)'/>\r\n</consumer></circuit>";
    let diagnostics = parse(text).unwrap_err().to_string();
    let wanted = [
        "line 1, column 10: `circuit` has no attribute `leese`; did you mean `lease`?",
        "line 1, column 21: `priority`: `high` is not a priority",
        "line 3, column 1: HCDL has no element `filtre`; did you mean `filter`?",
        "line 4, column 21: `wait`: write `true` or `false`",
        "line 5, column 1: `filter` has no input",
        "line 5, column 29: `where`: the function `avg`",
    ];
    assert_eq!(diagnostics.lines().count(), wanted.len(), "{diagnostics}");
    assert!(diagnostics.lines().zip(wanted).all(|(found, wanted)| found.starts_with(wanted)), "{diagnostics}");
    assert_eq!(consuming(&"<x/>".repeat(500)).unwrap_err().0.len(), 100);
}

#[test]
fn each_rule_of_the_language_has_its_message() {
    for (inputs, wanted) in [
        ("", "`consumer` has no input"),
        ("<producer/>", "needs a `topic` or an `endpoint`"),
        ("<operator topic='t'/>", "`operator` has no input"),
        ("<producer topic='t'>P</producer>", "takes no inputs"),
        ("<producer topic='t'>hi</producer>", "holds the text `hi`"),
        ("<producer topic='t'><predicate/></producer>", "says nothing"),
        ("<buffer><predicate a='1'/>P</buffer>", "belongs in"),
        ("<buffer id='a'><buffer id='a'>P</buffer></buffer>", "already the id"),
        ("<buffer limit='0'>P</buffer>", "no bytes"),
        ("<filter>P</filter>", "needs `where`"),
        ("<filter where='a' xpath='a'>P</filter>", "not both"),
        ("<store topic='a/#'>P</store>", "wildcards"),
        ("<store topic='$a'>P</store>", "reserved"),
        ("<query>P</query>", "`query` has no SQL"),
        ("<query><sql>SELECT a FROM t WHERE a < 1</sql></query>", "write `<` as `&lt;`"),
        ("<wasm>P</wasm>", "`module`"),
        ("P</consumer><consumer>P", "only one consumer"),
        ("<inschema1 v='s'/>P", "`inschema1` has no input"),
        ("<producer topic=“t”/>", "straight quotes"),
        ("<producer topic=\"t”/>", "straight quotes"),
        ("<producer topic=t/>", "quotes around"),
        ("<producer topic='t wait='true'/>", "closing quote"),
        ("<producer topic='t' topic='u'/>", "given twice"),
        ("<producer topic='t'>", "`<producer>` is open"),
        ("<producer topic='t'", "add its `>`"),
    ] {
        let diagnostics = consuming(&inputs.replace('P', "<producer topic='t'/>")).unwrap_err();
        assert!(diagnostics.0.len() == 1 && diagnostics.0[0].message.contains(wanted), "{inputs}: {diagnostics}");
    }
    assert_refused(parse("<!DOCTYPE circuit><circuit/>"), "DOCTYPE");
    assert_refused(parse("<circuit/>"), "needs a `consumer`");
    assert_refused(parse("<circuit from='2026-02-01' until='2026-01-01'/>"), "before `from`");
    assert_refused(parse(&format!("{ALERTS}<circuit/>")), "one root");
    assert_refused(parse("SELECT 1"), "outside any element");
}

#[test]
fn schemas_must_agree_through_operators_that_pass_items_on() {
    let expecting = |through: &str, end: &str| {
        consuming(&format!(
            "<inschema0 v='a'/><{through}>\n<producer topic='t'/><producer topic='u' outschema='b'/></{end}>"
        ))
    };
    assert_refused(
        expecting("buffer", "buffer"),
        "line 2, column 1: the schema `a` disagrees with `b`, which its input has on line 3",
    );
    assert_refused(expecting("operator topic='o' inschema1='c'", "operator"), "`c` disagrees with `b`");
    assert!(expecting("operator topic='o' inschema0='c' inschema1='b'", "operator").is_ok());
}

#[test]
fn limits_are_exact_and_the_deepest_circuit_fits_a_small_stack() {
    on_small_stack(|| {
        let nested = |depth: usize| {
            let producer = "<producer topic='t' outschema='s'/>";
            format!(
                "<circuit><consumer>{}{producer}{}</consumer></circuit>",
                "<buffer>".repeat(depth - 3),
                "</buffer>".repeat(depth - 3)
            )
        };
        assert!(parse(&nested(64)).is_ok());
        assert_refused(parse(&nested(65)), "limit of 64");
        assert_refused(parse(&nested(50_000)), "limit of 64");
        let limits = HcdlLimits { max_depth: 256, ..HcdlLimits::default() };
        let deepest = Circuit::parse(&nested(256), &limits).unwrap();
        assert_eq!(Circuit::parse(&deepest.to_string(), &limits), Ok(deepest.clone()));
        let padded = |length: usize| format!("{ALERTS}{}", " ".repeat(length - ALERTS.len()));
        assert!(parse(&padded(1 << 20)).is_ok());
        assert_refused(parse(&padded((1 << 20) + 1)), "limit of 1 MiB");
    });
}

#[test]
fn a_long_line_is_clipped_around_its_caret() {
    let text = format!("<circuit{0} x='1'{0}/>", " ".repeat(500));
    let rendered = parse(&text).unwrap_err().render("f", &text);
    let [.., source, caret] = rendered.lines().collect::<Vec<_>>()[..] else { panic!("{rendered}") };
    assert!(source.len() < 130, "{source}");
    assert_eq!(source.chars().nth(caret.len() - 1), Some('x'));
}

#[test]
fn typed_text_equals_each_value_that_it_could_mean() {
    let cases = [
        ("2", Value::Int(2), true),
        ("2", Value::Float(2.0), true),
        ("2", Value::Text("2".into()), true),
        ("true", Value::Bool(true), true),
        ("1", Value::Bool(true), false),
        ("02115", Value::Int(2115), false),
        ("2.0", Value::Text("2".into()), false),
        ("9007199254740993", Value::Int(9007199254740992), false),
        ("it's", Value::Text("it's".into()), true),
    ];
    for key in ["crew", "where", "odd \"key\"", "xmlns", "a:b"] {
        for (typed, value, wanted) in cases.clone() {
            let condition = Condition::Equals { key: key.into(), value: typed.into() };
            let selector = Selector { topic: "t".parse().ok(), conditions: vec![condition.clone()], endpoint: None };
            let mut circuit = Circuit::default();
            circuit
                .consumer
                .inputs
                .push(Node::new(NodeKind::Producer { selector, matching: Match::All, wait: false }, vec![]));
            let reread = Circuit::parse(&circuit.to_string(), &HcdlLimits::default()).unwrap();
            assert_eq!(reread, circuit);
            let reread = &reread.consumer.inputs[0].kind.selector().unwrap().conditions[0];
            let predicates = Predicates::from([(key.into(), value)]);
            assert_eq!([condition.holds(&predicates), reread.holds(&predicates)], [wanted; 2], "{condition}");
        }
    }
}
