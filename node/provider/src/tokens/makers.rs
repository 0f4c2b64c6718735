//! Who made each circuit and service, and so who may destroy it.
//!
//! A maker is a token's name, so a token that is revoked and made again under its name keeps what it made. The record
//! is written in the same commit as the thing itself. Something with no record was made before makers were kept, and
//! goes to the first token that uses it.

use std::fmt;

use hourglass_model::{CircuitId, ServiceName, codec};
use hourglass_storage::{Storage, Table};
use serde::{Deserialize, Serialize};

use crate::api::{Caller, Problem, ProblemKind};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Thing {
    Circuit(CircuitId),
    Service(ServiceName),
}

/// What a request would do to a thing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Use {
    /// Asks for it again just as it is.
    Renew,
    /// Announces again, just as it was, a service that had ended.
    Revive,
    /// Frees lines, by an acknowledgement or a commit.
    Consume,
    /// Announces a service on other terms, but with the same `allow`.
    Restate,
    End,
    /// Deletes it, moves it, or changes who may read it.
    Destroy,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ownership {
    thing: Thing,
    maker: Maker,
    /// The first to consume a thing that was made for anybody to consume.
    consumer: Option<Maker>,
    /// The token that last revived a service, and so may end it again.
    reviver: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Maker {
    Unknown,
    Node,
    Local,
    Standing { is_for_application: bool },
    Token(String),
}

impl Ownership {
    pub(crate) fn new(thing: Thing, caller: &Caller) -> Ownership {
        let maker = match caller {
            Caller::Node => Maker::Node,
            Caller::Local => Maker::Local,
            Caller::Standing { is_for_application } => Maker::Standing { is_for_application: *is_for_application },
            Caller::Token { name, .. } => Maker::Token(name.to_string()),
        };
        Ownership { thing, maker, consumer: None, reviver: None }
    }

    /// A record that cannot be read leaves the thing to admins.
    pub(crate) fn load(thing: Thing, storage: &Storage) -> Ownership {
        match Table::Maker.get(storage, thing.key()) {
            Ok(Some(ownership)) => ownership,
            Ok(None) => Ownership { thing, maker: Maker::Unknown, consumer: None, reviver: None },
            Err(_) => Ownership::new(thing, &Caller::Node),
        }
    }

    pub(crate) fn save(&self, storage: &mut Storage) {
        Table::Maker.put(storage, self.thing.key(), self);
    }

    /// The other things in this one's bucket. Things also end by themselves, as leases lapse, so whoever adds a record
    /// [forgets](Thing::forget) those of its neighbours that are gone. That keeps about one stale record to a bucket.
    pub(crate) fn neighbours(&self, storage: &Storage) -> Vec<Thing> {
        let records = Table::Maker.bytes_under(storage, &self.thing.key()[..BUCKET_BYTES]);
        let things = records.iter().filter_map(|(_, record)| codec::decode(record).ok().map(|it: Ownership| it.thing));
        things.filter(|thing| *thing != self.thing).collect()
    }

    /// Gives the record as it must be once the request has succeeded, if that differs.
    pub(crate) fn permit(&self, caller: &Caller, wanted: Use) -> Result<Option<Ownership>, Problem> {
        let taken_over = || Ownership::new(self.thing.clone(), caller);
        // Without a token there is no name to give a thing to the application that it is meant for.
        let is_offered = matches!(self.maker, Maker::Local | Maker::Standing { is_for_application: true });
        if is_offered && wanted == Use::Consume {
            let consumer = Some(taken_over().maker);
            if self.consumer == consumer {
                return Ok(None);
            } else if self.consumer.is_none() && !matches!(caller, Caller::Standing { .. }) {
                return Ok(Some(Ownership { consumer, ..self.clone() }));
            }
        }
        let (name, is_admin) = match caller {
            Caller::Token { name, is_admin } => (&**name, *is_admin),
            // What the node itself relies on is its own, whoever asked for it first.
            Caller::Node | Caller::Standing { .. } if !matches!(wanted, Use::Consume | Use::End) => {
                return Ok(Some(taken_over()).filter(|new| new.maker != self.maker));
            }
            Caller::Node if self.maker == Maker::Unknown => return Ok(Some(taken_over())),
            _ => return Ok(None),
        };
        let with_reviver = |name: Option<&str>| {
            Ok((self.reviver.as_deref() != name).then(|| Ownership { reviver: name.map(Into::into), ..self.clone() }))
        };
        match (&self.maker, wanted) {
            (Maker::Token(maker), _) if maker == name => with_reviver(None),
            _ if is_admin => Ok(None),
            (Maker::Unknown, Use::Renew | Use::Revive | Use::Consume | Use::Restate) => Ok(Some(taken_over())),
            (_, Use::Renew) => Ok(None),
            (_, Use::Revive) => with_reviver(Some(name)),
            (_, Use::End) if self.reviver.as_deref() == Some(name) => Ok(None),
            _ => Err(self.refusal(wanted)),
        }
    }

    fn refusal(&self, wanted: Use) -> Problem {
        let (kind, act) = match (&self.thing, wanted) {
            (Thing::Circuit(_), Use::Consume) => ("circuit", "acknowledge its lines"),
            (Thing::Circuit(_), _) => ("circuit", "delete it or move its operators"),
            (Thing::Service(_), Use::Consume) => ("service", "commit for it"),
            (Thing::Service(_), _) => ("service", "end it or announce it differently"),
        };
        ProblemKind::Forbidden.because(match (&self.consumer, wanted) {
            (Some(consumer), Use::Consume) => {
                format!(
                    "this {kind} is read by {consumer}, so only that or an admin may {act}; make a {kind} of your own"
                )
            }
            _ => format!(
                "this {kind} was made by {}, and only its maker or an admin may {act}; use such a token, or make a \
                 {kind} of your own under another name",
                self.maker
            ),
        })
    }
}

const BUCKET_BYTES: usize = 2;

impl Thing {
    pub(crate) fn forget(&self, storage: &mut Storage) {
        Table::Maker.delete(storage, self.key());
    }

    /// Its kind and one byte of a hash, which are its bucket, and then its name.
    fn key(&self) -> Vec<u8> {
        let (kind, name) = match self {
            Thing::Circuit(id) => (b'c', id.to_string()),
            Thing::Service(name) => (b's', name.to_string()),
        };
        [&[kind, crc32fast::hash(name.as_bytes()) as u8], name.as_bytes()].concat()
    }
}

impl fmt::Display for Maker {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Maker::Unknown => out.write_str("an earlier release, which kept no makers"),
            Maker::Node => Caller::Node.fmt(out),
            Maker::Local => Caller::Local.fmt(out),
            &Maker::Standing { is_for_application } => Caller::Standing { is_for_application }.fmt(out),
            Maker::Token(name) => write!(out, "the token `{name}`"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn token(name: &str) -> Caller {
        Caller::Token { name: name.into(), is_admin: false }
    }

    fn service() -> Thing {
        Thing::Service("meter".parse().unwrap())
    }

    #[test]
    fn a_thing_of_an_earlier_release_goes_to_the_first_token_that_uses_it_and_not_to_one_that_would_destroy_it() {
        let unknown = Ownership { maker: Maker::Unknown, ..Ownership::new(service(), &Caller::Node) };
        assert!(unknown.permit(&token("a"), Use::Destroy).is_err());
        assert_eq!(unknown.permit(&Caller::Local, Use::Consume), Ok(None));
        let adopted = unknown.permit(&token("a"), Use::Consume).unwrap().unwrap();
        assert_eq!(adopted.permit(&token("a"), Use::Destroy), Ok(None));
        assert!(adopted.permit(&token("b"), Use::Consume).is_err());
    }

    #[test]
    fn a_token_that_revives_a_service_may_end_it_until_its_maker_is_back() {
        let revived = Ownership::new(service(), &token("a")).permit(&token("b"), Use::Revive).unwrap().unwrap();
        assert_eq!(revived.permit(&token("b"), Use::End), Ok(None));
        assert!([Use::Restate, Use::Consume, Use::Destroy].iter().all(|it| revived.permit(&token("b"), *it).is_err()));
        let renewed = revived.permit(&token("a"), Use::Renew).unwrap().unwrap();
        assert!(renewed.permit(&token("b"), Use::End).is_err());
    }

    #[test]
    fn a_standing_circuit_is_consumed_by_one_token_and_only_if_it_is_for_an_application() {
        let circuit = Thing::Circuit(CircuitId::from_random([7; 16]));
        let standing = |is_for_application| Caller::Standing { is_for_application };
        let squatted = Ownership::new(circuit.clone(), &token("a"));
        let posting = squatted.permit(&standing(false), Use::Renew).unwrap().unwrap();
        assert!(posting.permit(&token("a"), Use::Consume).is_err());

        let read = Ownership::new(circuit, &standing(true)).permit(&token("a"), Use::Consume).unwrap().unwrap();
        assert_eq!(read.permit(&standing(true), Use::Renew), Ok(None));
        assert!(read.permit(&token("b"), Use::Consume).is_err() && read.permit(&token("a"), Use::Destroy).is_err());
    }
}
