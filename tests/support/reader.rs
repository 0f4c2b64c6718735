//! A consumer that keeps every line of a circuit, and carries on across its node's restarts.

use hourglass_client::{Client, Item, Line, Notice, NoticeKind, Position};

use super::{Provider, wait_for};

/// The HCDL of a circuit that has notices, with these further attributes and these inputs to its consumer.
pub fn circuit(attributes: &str, inputs: &str) -> String {
    format!(r#"<circuit notify="true" {attributes}><consumer>{inputs}</consumer></circuit>"#)
}

/// The payloads of a circuit's printed lines, which must all be items.
pub fn payloads_in(lines: &str) -> Vec<String> {
    let payload = |line| match Line::parse(line).unwrap() {
        Line::Item(item) => item.data.to_string(),
        other => panic!("not an item: {other:?}"),
    };
    lines.lines().map(payload).collect()
}

pub struct Reader {
    pub id: String,
    client: Client,
    position: Position,
    lines: Vec<Line>,
}

impl Reader {
    #[track_caller]
    pub fn open(manager: &Provider, name: &str, hcdl: &str) -> Reader {
        Reader::of(manager, manager.put_circuit(name, hcdl).unwrap().id)
    }

    pub fn of(manager: &Provider, id: String) -> Reader {
        Reader { id, client: manager.node.client(), position: Position::default(), lines: Vec::new() }
    }

    /// Reads every producer on a topic, those to come included.
    #[track_caller]
    pub fn on_topic(manager: &Provider, topic: &str) -> Reader {
        Reader::open(manager, topic, &circuit("", &format!(r#"<producer topic="{topic}" wait="true"/>"#)))
    }

    /// Reads and acknowledges what is there now.
    #[track_caller]
    pub fn catch_up(&mut self) {
        let mut lines = self.client.items_so_far(&self.id, &self.position).unwrap();
        let known = self.lines.len();
        self.lines.extend(lines.by_ref().map(Result::unwrap));
        if self.lines.len() > known {
            self.position = lines.reached().clone();
            self.client.ack(&self.id, &self.position).unwrap();
        }
        assert!(self.lines.is_sorted_by(|one, next| one.offset() < next.offset()), "offsets must rise");
    }

    #[track_caller]
    fn wait_until(&mut self, what: &str, holds: impl Fn(&Reader) -> bool) {
        let look = || {
            self.catch_up();
            (holds(self), format!("{} items, and {:?}", self.items().count(), self.notice_kinds()))
        };
        wait_for(what, look, |(holds, _)| *holds);
    }

    #[track_caller]
    pub fn wait_for_items(&mut self, count: usize) {
        self.wait_until(&format!("{count} items"), |reader| reader.items().count() >= count);
    }

    #[track_caller]
    pub fn wait_for_notice(&mut self, kind: NoticeKind, producer: &str) {
        self.wait_until(&format!("{kind:?} from {producer}"), |reader| {
            reader.notices().any(|notice| notice.kind == kind && notice.producer.as_deref() == Some(producer))
        });
    }

    /// Ends a producer, so that no repeat can still be on its way, and returns everything that came from it.
    #[track_caller]
    pub fn finish(&mut self, provider: &Provider, service: &str) -> Vec<String> {
        let endpoint = format!("{}/{service}", provider.name);
        provider.end_service(service).unwrap();
        self.wait_for_notice(NoticeKind::Ended, &endpoint);
        self.items().filter(|item| item.producer == endpoint).map(|item| item.data.to_string()).collect()
    }

    /// Asserts that the readings arrive without any further input: once each, in order, and with no gap.
    #[track_caller]
    pub fn assert_whole(&mut self, provider: &Provider, service: &str, readings: &[String]) {
        let endpoint = format!("{}/{service}", provider.name);
        self.wait_until(&format!("{} items from {endpoint}", readings.len()), |reader| {
            reader.items().filter(|item| item.producer == endpoint).count() >= readings.len()
        });
        assert_eq!(self.finish(provider, service), readings);
        assert!(!self.notice_kinds().contains(&NoticeKind::Gap), "{:?}", self.notices().collect::<Vec<_>>());
    }

    pub fn items(&self) -> impl Iterator<Item = &Item> {
        self.lines.iter().filter_map(|line| if let Line::Item(item) = line { Some(item) } else { None })
    }

    pub fn payloads(&self) -> Vec<String> {
        self.items().map(|item| item.data.to_string()).collect()
    }

    pub fn notices(&self) -> impl Iterator<Item = &Notice> {
        self.lines.iter().filter_map(|line| if let Line::Notice(notice) = line { Some(notice) } else { None })
    }

    pub fn notice_kinds(&self) -> Vec<NoticeKind> {
        self.notices().map(|notice| notice.kind.clone()).collect()
    }

    /// One producer's readings are each delivered, in order, or else counted by a gap in their very place.
    /// Returns how many were lost.
    #[track_caller]
    pub fn assert_accounts_for(&self, readings: &[String]) -> usize {
        let mut next = 0;
        for line in &self.lines {
            match line {
                Line::Item(item) => {
                    assert_eq!(Some(&item.data.to_string()), readings.get(next), "at offset {}", item.offset);
                    next += 1;
                }
                Line::Notice(gap) if gap.kind == NoticeKind::Gap => next += gap.lost.expect("a count") as usize,
                _ => {}
            }
        }
        assert_eq!(next, readings.len());
        readings.len() - self.items().count()
    }
}
