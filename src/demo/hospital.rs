//! The hospital's application: one circuit from every ambulance, read and acknowledged as any consumer would.

use hourglass_client::{Client, Error, Line, NoticeKind, Position};

use super::DemoError;
use super::ambulance::{FLEET, SERVICE, TOPIC};
use super::board::Board;

const CIRCUIT: &str = "emergency-room";

pub(super) fn open_circuit(client: &Client) -> Result<(), Error> {
    let hcdl =
        format!(r#"<circuit notify="true"><consumer><producer topic="{TOPIC}" wait="true"/></consumer></circuit>"#);
    client.put_circuit(CIRCUIT, &hcdl).map(drop)
}

/// Writes down every line as it comes, until each ambulance has ended.
pub(super) fn consume(client: &Client, board: &Board) -> Result<(), DemoError> {
    let mut lines = client.items(CIRCUIT, &Position::default())?;
    while !board.sheet().rows.iter().all(|row| row.has_ended) {
        let line = lines.next().unwrap_or_else(|| Err(Error::Unexpected("the circuit's stream ended early".into())))?;
        match &line {
            Line::Item(item) => {
                board.with_row(sender(&item.producer)?, |row| row.account.delivered.push(item.data.to_string()));
            }
            Line::Notice(notice) => {
                let index = sender(notice.producer.as_deref().unwrap_or_default())?;
                match notice.kind {
                    NoticeKind::Joined => {}
                    NoticeKind::Disconnected => board.with_row(index, |row| row.is_disconnected = true),
                    NoticeKind::Reconnected => board.with_row(index, |row| row.is_disconnected = false),
                    NoticeKind::Ended => board.with_row(index, |row| row.has_ended = true),
                    _ => board.tell(index, line.raw()),
                }
            }
            _ => {}
        }
        if !lines.has_buffered() {
            client.ack(CIRCUIT, lines.reached())?;
        }
    }
    Ok(())
}

fn sender(endpoint: &str) -> Result<usize, Error> {
    let index = FLEET.iter().position(|plan| endpoint.split_once('/') == Some((plan.name, SERVICE)));
    index.ok_or_else(|| Error::Unexpected(format!("a line comes from `{endpoint}`, which is no ambulance")))
}
