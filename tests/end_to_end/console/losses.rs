//! What counts as a loss, and what is shown while that cannot be known.

use hourglass_client::Announcement;

use super::browser::Browser;
use super::{address, cramped_edge, figure, overfill};
use crate::support::{Provider, Reader, circuit, noise, stdout_of, wait_for};

const LOST: &str = "Readings lost";

#[test]
fn asking_for_expired_history_is_no_loss() {
    let Some(browser) = Browser::or_skip() else { return };
    let node = Provider::found_with("ward", &["--retain=1s"]);
    node.offer("bed", Announcement::new("vitals"));
    node.send("bed", &noise(40, 10));
    wait_for("the readings to expire", || node.status().unwrap().unclaimed_items, |kept| *kept == 0);

    browser.open_editor(&node);
    browser.run("SELECT count(*) AS n FROM vitals [RANGE 1h]", "start", "now");
    browser.wait_to_read(".remarks", "No longer kept, and so not in this result: 40 readings of ward/bed (expired).");
    browser.run("SELECT n FROM vitals", "1h", "");
    browser.wait_to_read(".remarks", "not in this result: an unknown number of readings of ward/bed");
    let id = Reader::open(&node, "archive", &circuit("from='start'", "<producer topic='vitals'/>")).id;
    browser.open(&format!("{}#circuits?id={id}", address(&node)));
    browser.wait_to_read("main", "expired before the circuit was made, so no loss");
    browser.wait_for_tile(LOST, "none", "good");
    browser.click("nav a[href='#network']");
    browser.wait_to_read(".tiles", "none no loss is reported");

    let status = node.status().unwrap();
    assert_eq!((status.gaps, status.lost_items, status.unseen_losses, status.warnings), (0, 0, 0, vec![]));
    let metrics = ureq::get(format!("{}metrics", address(&node))).call().unwrap().body_mut().read_to_string().unwrap();
    assert!(metrics.contains("hourglass_gaps_total 0\n") && metrics.contains("hourglass_lost_items_total 0\n"));
    browser.assert_no_errors();
}

#[test]
fn a_loss_is_unknown_while_its_edge_is_away_and_then_red_until_it_is_seen() {
    let Some(browser) = Browser::or_skip() else { return };
    let core = Provider::found("hospital");
    let (edge, reader) = cramped_edge(&core);
    browser.open(&format!("{}#circuits?id={}", address(&core), reader.id));
    browser.wait_for_tile(LOST, "none", "good");
    edge.wait_for_backlog(0);
    edge.cut();
    let dropped = figure(overfill(&edge));
    browser.wait_for_tile(LOST, "unknown", "warn");
    assert_eq!(browser.count("main .good"), 0);
    browser.check_looks("circuit-cut");
    browser.click("nav a[href='#circuits']");
    browser.wait_to_read("tbody", "running, with 1 source cut off");
    browser.click("nav a[href='#network']");
    browser.wait_to_read(".tiles", "unknown no new loss is reported; not known at amb-7");
    browser.open(&address(&edge));
    browser.wait_for_tile(LOST, &dropped, "bad");
    browser.check_looks("edge");

    edge.heal();
    browser.open(&address(&core));
    browser.wait_to_read(
        "[aria-label=Losses]",
        &format!("amb-7/monitor {dropped} buffer full circuit vitals at hospital 20"),
    );
    browser.wait_to_read("[aria-label=Losses]", &format!("amb-7/monitor {dropped} buffer full dropped at amb-7 20"));
    browser.wait_for_tile(LOST, &dropped, "bad");
    browser.check_looks("network-loss");
    assert!(stdout_of(core.run(&["status"])).contains("readings were lost from `amb-7/monitor`"));

    browser.click("nav a[href='#losses']");
    browser.wait_to_read("h1", "Losses");
    browser.click("button[name=hospital]");
    wait_for("one loss to be seen", || core.status().unwrap().unseen_losses, |unseen| *unseen == 0);
    browser.wait_to_read("tbody", " seen");
    browser.check_looks("losses");
    assert_eq!(edge.status().unwrap().unseen_losses, 1);
    assert!(stdout_of(core.run(&["losses", "--seen"])).contains("(dropped there)"));
    browser.click("nav a[href='#network']");
    browser.wait_for_tile(LOST, "none new", "good");
    assert_eq!((edge.status().unwrap().unseen_losses, core.status().unwrap().warnings), (0, vec![]));
    browser.assert_no_errors();
}
