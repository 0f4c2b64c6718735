//! Who made each circuit and service, and so who may destroy it.
//!
//! A maker is a token's name, so a token that is revoked and made again under its name keeps what it made. The record
//! is written in the same commit as the resource itself. A resource with no record was made by a release that kept
//! no makers, and goes to the first token that uses it.

use std::fmt;

use hourglass_model::{CircuitId, ServiceName, codec};
use hourglass_storage::{Storage, Table};
use serde::{Deserialize, Serialize};

use crate::api::{Caller, Problem, ProblemKind};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Resource {
    Circuit(CircuitId),
    Service(ServiceName),
}

/// What a request would do to a resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    /// Requests the resource again, unchanged.
    Renew,
    /// Announces an ended service again, unchanged.
    Revive,
    /// Frees lines, by an acknowledgement or a commit.
    Consume,
    /// Announces a service on other terms, but with the same `allow`.
    Change,
    End,
    /// Deletes the resource, moves its operators, or changes who may read it.
    Destroy,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ownership {
    #[serde(rename = "thing")]
    resource: Resource,
    maker: Maker,
    /// The first caller to consume a resource that was made for anybody to consume.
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
    pub(crate) fn new(resource: Resource, caller: &Caller) -> Ownership {
        let maker = match caller {
            Caller::Node => Maker::Node,
            Caller::Local => Maker::Local,
            Caller::Standing { is_for_application } => Maker::Standing { is_for_application: *is_for_application },
            Caller::Token { name, .. } => Maker::Token(name.to_string()),
        };
        Ownership { resource, maker, consumer: None, reviver: None }
    }

    /// A record that cannot be read leaves the resource to admins.
    pub(crate) fn load(resource: Resource, storage: &Storage) -> Ownership {
        match Table::Maker.get(storage, resource.key()) {
            Ok(Some(ownership)) => ownership,
            Ok(None) => Ownership { resource, maker: Maker::Unknown, consumer: None, reviver: None },
            Err(_) => Ownership::new(resource, &Caller::Node),
        }
    }

    pub(crate) fn save(&self, storage: &mut Storage) {
        Table::Maker.put(storage, self.resource.key(), self);
    }

    /// The other resources in this one's bucket. Resources also end by themselves, as leases lapse, so whoever adds a
    /// record [forgets](Resource::forget) those of its neighbours that are gone. That keeps about one stale record to a
    /// bucket.
    pub(crate) fn neighbours(&self, storage: &Storage) -> Vec<Resource> {
        let records = Table::Maker.bytes_under(storage, &self.resource.key()[..BUCKET_BYTES]);
        let resources =
            records.iter().filter_map(|(_, record)| codec::decode(record).ok().map(|it: Ownership| it.resource));
        resources.filter(|resource| *resource != self.resource).collect()
    }

    /// Checks that `caller` may take this action. Returns the record to save if the request succeeds, or `None` if the
    /// record stays as it is.
    pub(crate) fn permit(&self, caller: &Caller, action: Action) -> Result<Option<Ownership>, Problem> {
        let taken_over = || Ownership::new(self.resource.clone(), caller);
        // A maker without a token cannot name the application that a resource is for, so the first consumer gets it.
        let is_offered = matches!(self.maker, Maker::Local | Maker::Standing { is_for_application: true });
        if is_offered && action == Action::Consume {
            let consumer = Some(taken_over().maker);
            if self.consumer == consumer {
                return Ok(None);
            } else if self.consumer.is_none() && !matches!(caller, Caller::Standing { .. }) {
                return Ok(Some(Ownership { consumer, ..self.clone() }));
            }
        }
        let (name, is_admin) = match caller {
            Caller::Token { name, is_admin } => (&**name, *is_admin),
            // The node takes over any resource that it relies on, whoever made it.
            Caller::Node | Caller::Standing { .. } if !matches!(action, Action::Consume | Action::End) => {
                return Ok(Some(taken_over()).filter(|new| new.maker != self.maker));
            }
            Caller::Node if self.maker == Maker::Unknown => return Ok(Some(taken_over())),
            _ => return Ok(None),
        };
        let with_reviver = |name: Option<&str>| {
            Ok((self.reviver.as_deref() != name).then(|| Ownership { reviver: name.map(Into::into), ..self.clone() }))
        };
        match (&self.maker, action) {
            (Maker::Token(maker), _) if maker == name => with_reviver(None),
            _ if is_admin => Ok(None),
            (Maker::Unknown, Action::Renew | Action::Revive | Action::Consume | Action::Change) => {
                Ok(Some(taken_over()))
            }
            (_, Action::Renew) => Ok(None),
            (_, Action::Revive) => with_reviver(Some(name)),
            (_, Action::End) if self.reviver.as_deref() == Some(name) => Ok(None),
            _ => Err(self.refusal(action)),
        }
    }

    fn refusal(&self, action: Action) -> Problem {
        let (kind, verb) = match (&self.resource, action) {
            (Resource::Circuit(_), Action::Consume) => ("circuit", "acknowledge its lines"),
            (Resource::Circuit(_), _) => ("circuit", "delete it or move its operators"),
            (Resource::Service(_), Action::Consume) => ("service", "commit for it"),
            (Resource::Service(_), _) => ("service", "end it or announce it differently"),
        };
        ProblemKind::Forbidden.because(match (&self.consumer, action) {
            (Some(consumer), Action::Consume) => {
                format!(
                    "this {kind} is read by {consumer}, so only that or an admin may {verb}; make a {kind} of your own"
                )
            }
            _ => format!(
                "this {kind} was made by {}, and only its maker or an admin may {verb}; use such a token, or make a \
                 {kind} of your own under another name",
                self.maker
            ),
        })
    }
}

const BUCKET_BYTES: usize = 2;

impl Resource {
    pub(crate) fn forget(&self, storage: &mut Storage) {
        Table::Maker.delete(storage, self.key());
    }

    /// The key is the bucket, which is the kind and one byte of a hash, followed by the name.
    fn key(&self) -> Vec<u8> {
        let (kind, name) = match self {
            Resource::Circuit(id) => (b'c', id.to_string()),
            Resource::Service(name) => (b's', name.to_string()),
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

    fn service() -> Resource {
        Resource::Service("meter".parse().unwrap())
    }

    #[test]
    fn a_resource_of_an_earlier_release_goes_to_the_first_token_that_uses_it_and_not_to_one_that_would_destroy_it() {
        let unknown = Ownership { maker: Maker::Unknown, ..Ownership::new(service(), &Caller::Node) };
        assert!(unknown.permit(&token("a"), Action::Destroy).is_err());
        assert_eq!(unknown.permit(&Caller::Local, Action::Consume), Ok(None));
        let adopted = unknown.permit(&token("a"), Action::Consume).unwrap().unwrap();
        assert_eq!(adopted.permit(&token("a"), Action::Destroy), Ok(None));
        assert!(adopted.permit(&token("b"), Action::Consume).is_err());
    }

    #[test]
    fn a_token_that_revives_a_service_may_end_it_until_its_maker_is_back() {
        let revived = Ownership::new(service(), &token("a")).permit(&token("b"), Action::Revive).unwrap().unwrap();
        assert_eq!(revived.permit(&token("b"), Action::End), Ok(None));
        assert!(
            [Action::Change, Action::Consume, Action::Destroy]
                .iter()
                .all(|it| revived.permit(&token("b"), *it).is_err())
        );
        let renewed = revived.permit(&token("a"), Action::Renew).unwrap().unwrap();
        assert!(renewed.permit(&token("b"), Action::End).is_err());
    }

    #[test]
    fn a_standing_circuit_is_consumed_by_one_token_and_only_if_it_is_for_an_application() {
        let circuit = Resource::Circuit(CircuitId::from_random([7; 16]));
        let standing = |is_for_application| Caller::Standing { is_for_application };
        let squatted = Ownership::new(circuit.clone(), &token("a"));
        let posting = squatted.permit(&standing(false), Action::Renew).unwrap().unwrap();
        assert!(posting.permit(&token("a"), Action::Consume).is_err());

        let read = Ownership::new(circuit, &standing(true)).permit(&token("a"), Action::Consume).unwrap().unwrap();
        assert_eq!(read.permit(&standing(true), Action::Renew), Ok(None));
        assert!(
            read.permit(&token("b"), Action::Consume).is_err() && read.permit(&token("a"), Action::Destroy).is_err()
        );
    }
}
