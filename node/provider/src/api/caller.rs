//! Who made a request.

use std::fmt;
use std::sync::Arc;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Caller {
    /// The node's own code, such as its MQTT server, or an emulator.
    Node,
    /// A client on loopback that showed no token.
    Local,
    /// A `[[producer]]` or `[[circuit]]` of the config. A circuit with no `post` is opened for an application to read.
    Standing {
        is_for_application: bool,
    },
    Token {
        name: Arc<str>,
        is_admin: bool,
    },
}

impl Caller {
    /// Every caller is an admin, except a token without that scope.
    pub fn is_admin(&self) -> bool {
        !matches!(self, Caller::Token { is_admin: false, .. })
    }
}

impl fmt::Display for Caller {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Caller::Node => out.write_str("the node"),
            Caller::Local => out.write_str("a client on loopback with no token"),
            Caller::Standing { .. } => out.write_str("the node's config"),
            Caller::Token { name, .. } => write!(out, "the token `{name}`"),
        }
    }
}
