//! The errors that invalid scenarios get.

use super::{file, parse};
use crate::scenario::Scenario;

/// Each line is what follows `start`, with `; ` for a line break, then `=>` and a part of the only error.
fn assert_refused(start: &str, cases: &str) {
    let wrong = cases.trim().lines().filter_map(|case| {
        let (rest, expected) = case.trim().split_once(" => ").unwrap();
        let said = parse(&format!("{start}{rest}").replace("; ", "\n")).err().map(|faults| faults.to_string());
        let said = said.unwrap_or_default();
        (said.lines().count() != 1 || !said.contains(expected)).then(|| format!("{case}\n{said}\n"))
    });
    let wrong: String = wrong.collect();
    assert!(wrong.is_empty(), "{wrong}");
}

#[test]
fn typos_in_keys_tables_and_groups() {
    let cases = r#"
        retian = '1h' => line 9, column 1: [[provider]] has no key `retian`; did you mean `retain`?
        seed = 1 => move it above the first table
        sync-time = '1ms'; sync_time = '2ms' => line 10, column 1: `sync_time`: it is set twice
        retain = 5 => `retain`: 5 has no unit; write "5s"
        retain = 5s => `retain`: this is not TOML
        ``` => which is Markdown
        max_disconnect = 0 => only a core is never away
        home = 'amb-1a' => `amb-1a` is no core
        home = 'hbu' => did you mean `hub`?
        [provider]; name = 'x' => head each such table `[[provider]]`
        [link]; provider = 'hub' => write `[[link]]`, with two brackets
        [[links]]; provider = 'hub' => did you mean `link`?
        [[town]]; pace = 2 => write one table, [town]
        [town]; pace = nan => a number from 0.01 to 1000
        [[provider]]; name = 'x'; count = 3 => put `{n}` or a variable
        [[provider]]; name = 'x{n}'; count = 2000 => over the limit of 2000 providers
        [[provider]]; name = 'x{n}'; [[link]]; provider = 'x1' => give the table a `count`
        [[provider]]; name = '{a}'; role = 'core'; home = '{b}'; each = [{a='x',b='y'}, {a='y',b='x'}] => lead back
        [[link]]; latency = '1s' => line 9, column 1: `provider`: [[link]] needs it
        [[link]]; provider = 'bus-*' => `bus-*` matches no provider
        [[link]]; provider = 'amb-*'; latency = '{unti}s' => no variable for `{unti}`; did you mean `{unit}`?
        [[link]]; provider = 'amb-*'; latency = '{crew}' => `latency` (for `amb-1a`): 2 has no unit
        [[link]]; provider = 'hub'; latency = '{' => has no partner"#;
    assert_refused("", cases);
}

#[test]
fn links_that_cannot_be() {
    let cases = r#"
        bandwidth = 9600 => write a number and a unit
        bandwidth = '5 MB/s' => may mean bytes or bits
        bandwidth = '1bit/s' => from 1kbit/s
        loss = 1 => below 100%
        trace = 'drive.up'; bandwidth = '1Mbps' => `trace` already limits the way up
        trace = 'gone' => `trace`: gone: there is no such file
        trace = 'unsorted.up' => unsorted.up: line 2: 5 is less than the 10
        trace = 'pulse.jsonl' => line 1: `{"hr":70}` is not a time
        trace = 'zero.up' => no time above 0
        outages = ['1s', '2s'] => a list of pairs
        outages = [['2s', '1s']] => takes no time
        outages = [['2s', '1m']] => 1m is after the scenario's end at 40s
        coverage = { on = '1ms', off = '1s' } => `on`: write a duration from 100ms
        to = 'hub'; [[link]]; provider = 'hub'; to = 'amb-2a' => on line 9 already gives `hub` a link to `amb-2a`"#;
    assert_refused("[[link]]; provider = 'amb-*'; ", cases);
}

#[test]
fn services_that_cannot_be() {
    let cases = r#"
        every = '0s' => from 1ms
        batch = 0 => a whole number from 1
        name = '$x' => is kept for Hourglass
        from = '40s' => would never publish
        size = '2MiB' => raise its `max_item_size`
        size = '1MB'; batch = 100 => over the limit of 32 MiB a post
        every = '1ms'; batch = 10000 => over the limit of 10000000 readings
        repeat = false => only a `file` is repeated
        predicates = { a = [1] } => `predicates`: `a`: write one line of text
        file = 'numbers.jsonl' => line 2: the reading is no JSON object
        file = 'marked.jsonl' => line 2: the reading has a key `_id`
        file = 'cut.jsonl' => cut.jsonl: line 2
        file = 'empty.json' => it holds no readings
        [[operator]]; provider = 'amb-2a'; topic = 'v' => already gives `amb-2a` a service `v`
        [[operator]]; provider = 'hub'; topic = 'o'; where = '_time IS NULL' => a filter on `_time`
        [[ambulance]]; provider = 'amb-*'; vitals = 'pulse.jsonl' => add a `[[hospital]]`
        [[hospital]]; provider = 'hub'; position = [91, 0]; beds = 1; treats = 'x' => from -90 to 90"#;
    assert_refused("[[producer]]; provider = 'amb-*'; topic = 'v'; ", cases);
}

#[test]
fn circuits_that_the_ledger_could_not_judge() {
    let start = "[[producer]]; provider = 'amb-*'; topic = 'v'; [[circuit]]; provider = 'hub'; ";
    let cases = r#"
        at = '1s' => needs a `topic`
        topic = 'w' => no producer of the scenario has the topic `w`
        topic = 'v'; name = 'x'; count = 2 => already gives `hub` a circuit `x`
        topic = 'v'; count = 20000; each = [{}, {}] => over the limit of 20000 circuits
        topic = 'v'; where = "a = '{x}'"; each = [{ x = "' OR '" }] => whose quote would end the text
        hcdl = '<circuit until="2030-01-01T00:00:00Z"><consumer><producer topic="v"/></consumer></circuit>' => `until` cannot be a time
        hcdl = '<circuit from="2026-01-01T00:00:00Z"><consumer><producer topic="v"/></consumer></circuit>' => calendar
        hcdl = '<circuit><consumer endpoint="amb-1a"><producer topic="v"/></consumer></circuit>' => 14, column 18"#;
    assert_refused(start, cases);
    let cases = r#"
        <producer topic="v" wiat="true"/> => line 16, column 21: `hcdl`: `producer` has no attribute `wiat`
        <producer topic="v"/>; <producer endpoint="amb-2a/v"/> => line 17, column 1: `hcdl`: `amb-2a/v` reaches the
        <producer endpoint="amb-2a/w"/> => no producer of the scenario matches
        <producer endpoint="192.0.2.1:1"/> => has no addresses
        <buffer at="hib"><producer topic="v"/></buffer> => did you mean `hub`?
        <operator topic="v"><producer topic="v"/></operator> => no operator of the scenario has the topic
        <filter where="_time > '2026-01-01T00:00:00Z'"><producer topic="v"/></filter> => a filter on `_time`
        <store topic="kept"><producer topic="+"/></store> => it reads `kept`, which the circuit on line 12 stores
        <store topic="kept"><producer endpoint="amb-1a"/></store> => it reads `kept`"#;
    let start_of_hcdl = format!("{start}hcdl = '''; <circuit><consumer>; ");
    assert_refused(&start_of_hcdl, &cases.replace(" => ", "</consumer></circuit>''' => "));
    let said = parse(&format!("{start}file = 'slip.hcdl'").replace("; ", "\n")).unwrap_err().to_string();
    assert!(said.contains("line 14, column 1: `file`: slip.hcdl: line 2, column 21: `producer` has no"), "{said}");
}

#[test]
fn faults_that_cannot_happen() {
    let cases = r#"
        kind = 'crahs' => did you mean `crash`?
        kind = 'crash'; bandwidth = '1Mbps' => it belongs to a `slow`, not to a `crash`
        kind = 'slow' => `bandwidth`: [[fault]] needs it
        kind = 'cut'; to = 'hub' => is the provider itself
        kind = 'cut'; until = '10s' => must end after it begins
        kind = 'cut'; for = '31s' => 41s is after the scenario's end
        kind = 'clock-step'; by = '1h'; for = '1s' => is for good
        kind = 'clock-step'; by = '-400y' => write a duration from
        kind = 'restore'; backup = '10s' => must be before `at`
        kind = 'wipe' => no living core could invite it
        kind = 'death' => would have no living core
        kind = 'crash'; count = 3 => already down from the `crash` on line 9
        kind = 'stop'; for = '5s'; [[fault]]; provider = '*'; kind = 'crash'; at = '14s' => line 14, column 1: `at`
        kind = 'cut'; [[fault]]; provider = 'a*'; kind = '{k}'; at = '40s'; each = [{k='death'},{k='stop'}] => `death`"#;
    assert_refused("[[fault]]; provider = 'hub'; at = '10s'; ", cases);
}

#[test]
fn cores_may_be_wiped_in_turn_but_not_together() {
    let wipes = |second: &str| {
        let wipe = |name, at| format!("[[fault]]\nprovider = '{name}'\nkind = 'wipe'\nat = '{at}'\nfor = '5s'\n");
        parse(&format!("[[provider]]\nname = 'b'\nrole = 'core'\n{}{}", wipe("hub", "1s"), wipe("b", second)))
    };
    assert!(wipes("7s").is_ok());
    assert!(wipes("3s").unwrap_err().to_string().contains("no living core could invite it"));
}

#[test]
fn separate_errors_are_reported_together_in_the_order_of_the_file() {
    let text = "seed = -1\n[[fault]]\nprovider = 'a'\nkind = 'cut'\nat = 3\n[[provider]]\nname = 'a'\nrole = 'boss'";
    let faults = Scenario::parse(text, &file).unwrap_err().0;
    let places: Vec<_> = faults.iter().map(|one| (one.position.line, one.message.split(':').next().unwrap())).collect();
    assert_eq!(places, [(1, "`duration`"), (1, "`seed`"), (5, "`at`"), (8, "`role`")]);
}

#[test]
fn a_small_file_cannot_expand_without_bound() {
    let rest = format!("[[link]]\nprovider = 'hub'\neach = [{{ a = '{}' }}]\n", "x".repeat(100_000));
    let faults = parse(&format!("{rest}trace = '{}'", "{a}".repeat(10_000))).unwrap_err();
    assert!(faults.to_string().ends_with("once its groups are written out; use smaller groups"), "{faults}");
}
