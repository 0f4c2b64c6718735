//! One method for each route of the HTTP API.

use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_json::value::RawValue;

use crate::client::Call;
use crate::lines::LOG_HEADER;
use crate::{
    Announcement, Circuit, Client, Committed, Discard, Drain, Error, Lines, Listing, Listings, Loss, Outputs, Position,
    ServiceInfo, SqlAnswer, Status, Token, View,
};

/// Services.
impl Client {
    /// Announces a service on this node, or renews it.
    pub fn announce(&self, name: &str, announcement: &Announcement) -> Result<ServiceInfo, Error> {
        self.json(Call::new("PUT", &["services", name]).json(&serde_json::to_string(announcement)?))
    }

    /// One of this node's own services.
    pub fn service(&self, name: &str) -> Result<ServiceInfo, Error> {
        self.json(Call::new("GET", &["services", name]))
    }

    /// Ends a producer. What it accepted is still delivered.
    pub fn end_service(&self, name: &str) -> Result<(), Error> {
        self.text(Call::new("DELETE", &["services", name])).map(drop)
    }

    /// The network's services on a topic (which may hold `+` and `#`) whose predicates meet a SQL condition.
    pub fn services(&self, topic: Option<&str>, condition: Option<&str>) -> Result<Vec<Listing>, Error> {
        self.find_services(topic, condition).map(|found| found.listings)
    }

    /// Like [`services`](Self::services), and also says whether the node could search the whole network.
    pub fn find_services(&self, topic: Option<&str>, condition: Option<&str>) -> Result<Listings, Error> {
        let query = [("topic", topic), ("where", condition)];
        let query: Vec<_> = query.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
        let answer = self.send(Call { query: &query, ..Call::new("GET", &["services"]) })?;
        let partial = answer.headers().get("hourglass-partial").is_some_and(|value| value == "true");
        Ok(Listings { listings: self.read_json(answer)?, partial })
    }

    /// Publishes each value as a JSON item, all or none, and returns how many once they are synced.
    ///
    /// After [`Error::Unreachable`] there is no telling whether they were accepted. To try again safely, use
    /// [`post_items`](Self::post_items) with a key.
    pub fn publish<T: Serialize>(&self, name: &str, items: &[T]) -> Result<u64, Error> {
        self.post_items(name, "application/json", &serde_json::to_vec(items)?, None)
    }

    /// Publishes a body, all or none, and returns how many items it held once they are synced.
    ///
    /// The media type is one that the node takes, such as `application/x-ndjson`, `application/xml` or `text/plain`.
    /// A body that is sent again with the same key is accepted only once.
    pub fn post_items(&self, name: &str, media_type: &str, body: &[u8], key: Option<&str>) -> Result<u64, Error> {
        self.post_items_with(name, media_type, &[], body, key)
    }

    /// Like [`post_items`](Self::post_items), with parameters that say how to read the body, such as `("dates", "dmy")`.
    pub fn post_items_with(
        &self,
        name: &str,
        media_type: &str,
        query: &[(&str, &str)],
        body: &[u8],
        key: Option<&str>,
    ) -> Result<u64, Error> {
        #[derive(Deserialize)]
        struct Answer {
            accepted: u64,
        }
        let header = key.map(|key| ("Idempotency-Key", key));
        self.json(Call { header, query, ..Call::new("POST", &["services", name, "items"]).body(media_type, body) })
            .map(|answer: Answer| answer.accepted)
    }

    /// Has the node count readings that a proxy gave up, in its status and its metrics.
    pub fn report_discard(&self, discard: &Discard) -> Result<(), Error> {
        self.text(Call::new("POST", &["discards"]).json(&serde_json::to_string(discard)?)).map(drop)
    }

    /// An operator's input after a position, held open. A [`Runner`](crate::Runner) does this for you.
    pub fn input(&self, name: &str, after: &Position) -> Result<Lines, Error> {
        Lines::open(self, &["services", name, "input"], after, true)
    }

    /// Commits an operator's input position, outputs and state, all or none. `None` keeps the last state.
    ///
    /// `after` is the offset that this run last loaded or committed. If another stands, as when the last commit of a
    /// killed run has only now arrived, nothing changes, and the state must be loaded again.
    pub fn commit(
        &self,
        name: &str,
        after: u64,
        through: &Position,
        outputs: &Outputs,
        state: Option<&RawValue>,
    ) -> Result<Committed, Error> {
        #[derive(Serialize)]
        struct Commit<'a> {
            after: u64,
            offset: u64,
            outputs: &'a Outputs,
            #[serde(skip_serializing_if = "Option::is_none")]
            state: Option<&'a RawValue>,
        }
        let body = serde_json::to_string(&Commit { after, offset: through.offset().unwrap_or(0), outputs, state })?;
        let header = through.log().map(|log| (LOG_HEADER, log));
        self.json(Call { header, ..Call::new("POST", &["services", name, "commit"]).json(&body) })
    }
}

/// Circuits. Each is known by its id, or by the name that it was put under.
impl Client {
    /// Opens a circuit with no name. It lapses unless it is read or renewed within its lease.
    pub fn open_circuit(&self, hcdl: &str) -> Result<Circuit, Error> {
        self.json(Call::new("POST", &["circuits"]).body("application/xml", hcdl.as_bytes()))
    }

    /// Opens a circuit under a name, or finds it again. The status is 409 if it differs, and 410 if it has lapsed.
    pub fn put_circuit(&self, name: &str, hcdl: &str) -> Result<Circuit, Error> {
        self.json(Call::new("PUT", &["circuits", name]).body("application/xml", hcdl.as_bytes()))
    }

    /// Runs a script of SQL, with parameters such as `("from", "start")`. A SELECT in it opens a circuit, which with a
    /// `name` is found again as by [`put_circuit`](Self::put_circuit).
    pub fn run_sql(&self, name: Option<&str>, sql: &str, parameters: &[(&str, &str)]) -> Result<SqlAnswer, Error> {
        #[derive(Deserialize)]
        struct Views {
            views: Option<Vec<View>>,
        }
        let path = Vec::from_iter(["circuits"].into_iter().chain(name));
        let call =
            Call::new(if name.is_some() { "PUT" } else { "POST" }, &path).body("application/sql", sql.as_bytes());
        let answer: Box<RawValue> = self.json(Call { query: parameters, ..call })?;
        Ok(match serde_json::from_str::<Views>(answer.get())?.views {
            Some(views) => SqlAnswer::Views(views),
            None => SqlAnswer::Circuit(serde_json::from_str(answer.get())?),
        })
    }

    /// The circuits that this node manages or has a part in.
    pub fn circuits(&self) -> Result<Vec<Circuit>, Error> {
        self.json(Call::new("GET", &["circuits"]))
    }

    /// One circuit.
    pub fn circuit(&self, circuit: &str) -> Result<Circuit, Error> {
        self.json(Call::new("GET", &["circuits", circuit]))
    }

    /// Starts a circuit's lease afresh.
    pub fn renew_circuit(&self, circuit: &str) -> Result<Circuit, Error> {
        self.json(Call::new("POST", &["circuits", circuit, "renew"]).json(""))
    }

    /// Takes a circuit down, with whatever it has not delivered.
    pub fn delete_circuit(&self, circuit: &str) -> Result<(), Error> {
        self.text(Call::new("DELETE", &["circuits", circuit])).map(drop)
    }

    /// A circuit's lines after a position, held open. Reading renews the lease, and acknowledges nothing.
    ///
    /// The lines end when the circuit is complete or deleted, or the node stops; [`circuit`](Self::circuit) says which.
    pub fn items(&self, circuit: &str, after: &Position) -> Result<Lines, Error> {
        Lines::open(self, &["circuits", circuit, "items"], after, true)
    }

    /// Like [`items`](Self::items), but ends with the lines that are there now.
    pub fn items_so_far(&self, circuit: &str, after: &Position) -> Result<Lines, Error> {
        Lines::open(self, &["circuits", circuit, "items"], after, false)
    }

    /// Frees every line up to a position, and returns the acknowledged offset that now stands.
    pub fn ack(&self, circuit: &str, through: &Position) -> Result<u64, Error> {
        #[derive(Deserialize)]
        struct Answer {
            offset: u64,
        }
        let body = json!({"offset": through.offset().unwrap_or(0)}).to_string();
        let header = through.log().map(|log| (LOG_HEADER, log));
        self.json(Call { header, ..Call::new("POST", &["circuits", circuit, "ack"]).json(&body) })
            .map(|answer: Answer| answer.offset)
    }
}

/// Where operators run.
impl Client {
    /// Moves a running operator to a provider, and pins it there. Returns once it runs there.
    pub fn move_operator(&self, circuit: &str, operator: &str, to: &str) -> Result<Circuit, Error> {
        let path = ["circuits", circuit, "operators", operator, "move"];
        let body = json!({"to": to}).to_string();
        self.json(Call { held_open: true, ..Call::new("POST", &path).json(&body) })
    }

    /// Has a provider take no more operators and shed those that it has. Ask again to see how many remain.
    pub fn drain(&self, provider: &str) -> Result<Drain, Error> {
        self.json(Call::new("POST", &["members", provider, "drain"]).json(""))
    }

    /// Has a drained provider take operators again.
    pub fn undrain(&self, provider: &str) -> Result<Drain, Error> {
        self.json(Call::new("DELETE", &["members", provider, "drain"]))
    }

    /// Uploads a WebAssembly module, binary or text, and returns the hash by which a `wasm` element names it.
    pub fn add_module(&self, file: &[u8]) -> Result<String, Error> {
        #[derive(Deserialize)]
        struct Answer {
            hash: String,
        }
        self.json(Call::new("POST", &["modules"]).body("application/wasm", file)).map(|answer: Answer| answer.hash)
    }
}

/// The node, its network's members, and its tokens.
impl Client {
    /// The node's backlog, buffer, peers and warnings.
    pub fn status(&self) -> Result<Status, Error> {
        self.json(Call::new("GET", &["status"]))
    }

    /// An invite with which one edge provider may join under this name.
    pub fn invite_edge(&self, name: &str) -> Result<String, Error> {
        self.invite(name, false)
    }

    /// An invite with which one core provider may join under this name.
    pub fn invite_core(&self, name: &str) -> Result<String, Error> {
        self.invite(name, true)
    }

    fn invite(&self, name: &str, core: bool) -> Result<String, Error> {
        #[derive(Deserialize)]
        struct Answer {
            invite: String,
        }
        self.json(Call::new("POST", &["invites"]).json(&json!({"name": name, "core": core}).to_string()))
            .map(|answer: Answer| answer.invite)
    }

    /// This node's losses, and at a core the latest unseen losses of every provider.
    pub fn losses(&self) -> Result<Vec<Loss>, Error> {
        self.json(Call::new("GET", &["losses"]))
    }

    /// Marks losses of one provider as seen. Readings that they have gained since they were listed stay unseen.
    pub fn mark_losses_seen(&self, provider: &str, losses: &[&Loss]) -> Result<(), Error> {
        let losses = Vec::from_iter(losses.iter().map(|loss| json!({"id": loss.id, "lost": loss.lost})));
        let body = json!({"provider": provider, "losses": losses}).to_string();
        self.text(Call::new("POST", &["losses", "seen"]).json(&body)).map(drop)
    }

    /// Puts a provider out of the network.
    pub fn revoke_member(&self, name: &str) -> Result<(), Error> {
        self.text(Call::new("DELETE", &["members", name])).map(drop)
    }

    /// Makes a token with some of the scopes `publish`, `read` and `admin`. It is never shown again.
    pub fn create_token(&self, name: &str, scopes: &[&str]) -> Result<String, Error> {
        #[derive(Deserialize)]
        struct Answer {
            token: String,
        }
        self.json(Call::new("POST", &["tokens"]).json(&json!({"name": name, "scopes": scopes}).to_string()))
            .map(|answer: Answer| answer.token)
    }

    /// The names and scopes of this node's tokens.
    pub fn tokens(&self) -> Result<Vec<Token>, Error> {
        self.json(Call::new("GET", &["tokens"]))
    }

    /// Makes a token useless.
    pub fn revoke_token(&self, name: &str) -> Result<(), Error> {
        self.text(Call::new("DELETE", &["tokens", name])).map(drop)
    }
}
