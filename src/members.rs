//! `invite`, `revoke` and `token`: who may join the network, and who may use a node's API.

use clap::{Args, Subcommand};
use hourglass_client::Client;
use hourglass_connector::Failure;
use hourglass_model::ProviderName;
use hourglass_sinks::terminal::table;

use crate::arguments::Connection;
use crate::terminal::{print, say};

#[derive(Args, Debug)]
pub(crate) struct InviteArgs {
    /// The name of the new provider. Inviting a known name replaces its key
    name: ProviderName,
    /// Invite a core, which listens and stays connected, rather than an edge
    #[arg(long)]
    core: bool,
}

pub(crate) fn invite(client: &Client, args: InviteArgs) -> Result<(), Failure> {
    let name = args.name.as_str();
    print(&if args.core { client.invite_core(name) } else { client.invite_edge(name) }?)
}

#[derive(Args, Debug)]
pub(crate) struct RevokeArgs {
    /// The provider to put out
    name: ProviderName,
}

pub(crate) fn revoke(client: &Client, args: RevokeArgs) -> Result<(), Failure> {
    client.revoke_member(args.name.as_str())?;
    say(format!("{} is revoked", args.name));
    Ok(())
}

#[derive(Subcommand, Debug)]
pub(crate) enum TokenCommand {
    /// Make a token and print it; it is never shown again
    Create {
        /// A name by which to list and revoke it
        name: String,
        /// What it may do; repeat for several. An operator needs publish and read
        #[arg(long, required = true, value_delimiter = ',', value_parser = ["publish", "read", "admin"])]
        scope: Vec<String>,
        #[command(flatten)]
        connection: Connection,
    },
    /// List the names and scopes of the tokens
    List {
        /// Print the node's JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        connection: Connection,
    },
    /// Make a token useless
    Revoke {
        /// The name that it was created with
        name: String,
        #[command(flatten)]
        connection: Connection,
    },
}

pub(crate) fn token(outer: Connection, command: TokenCommand) -> Result<(), Failure> {
    match command {
        TokenCommand::Create { name, scope, connection } => {
            let scopes: Vec<_> = scope.iter().map(String::as_str).collect();
            print(&connection.or(outer).client()?.create_token(&name, &scopes)?)
        }
        TokenCommand::List { json: true, connection } => {
            print(&connection.or(outer).client()?.get_raw(&["tokens"], &[])?)
        }
        TokenCommand::List { json: false, connection } => {
            let tokens = connection.or(outer).client()?.tokens()?;
            print(&table(["NAME", "SCOPES"], tokens.into_iter().map(|token| [token.name, token.scopes.join(", ")])))
        }
        TokenCommand::Revoke { name, connection } => {
            connection.or(outer).client()?.revoke_token(&name)?;
            say(format!("the token {name} is revoked"));
            Ok(())
        }
    }
}
