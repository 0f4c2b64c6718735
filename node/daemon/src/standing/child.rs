//! What a node and the commands that it runs agree on.

use std::time::Duration;

use axum::http::Uri;
use rustix::process::Pid;

pub(super) const PARENT_VARIABLE: &str = "HOURGLASS_PARENT";
/// How `--post` begins to say that its URL fails.
pub const POST_FAILS: &str = "cannot post";
/// What it says when that is over.
pub const POST_WORKS: &str = "posting works again";
/// How `--follow` begins to say that it cannot open a new file, and what it says when that is over.
pub const OPEN_FAILS: &str = "warning: cannot open the new";
pub const OPEN_WORKS: &str = "the new file could be opened after all";
/// How `--follow` begins to say that it cannot write its bookmark, which lasts until it exits.
pub const BOOKMARK_FAILS: &str = "warning: cannot keep the place";

/// The troubles that a child outlives: how the message about each begins, and the message that ends it.
pub(super) const LASTING_TROUBLES: [(&str, Option<&str>); 3] =
    [(POST_FAILS, Some(POST_WORKS)), (OPEN_FAILS, Some(OPEN_WORKS)), (BOOKMARK_FAILS, None)];

/// No message repeats the URL, whose path or query may be a secret.
pub fn webhook_url(text: &str) -> Result<Uri, String> {
    let is_usable =
        |url: &Uri| matches!(url.scheme_str(), Some("http" | "https")) && url.host().is_some_and(|it| !it.is_empty());
    let mend = "write a URL such as https://example.org/hook, with any space in it as %20";
    text.trim().parse().ok().filter(is_usable).ok_or_else(|| mend.into())
}

/// In a command that a node has started, makes sure that it does not outlive that node.
pub fn follow_parent() {
    let Some(parent) = std::env::var(PARENT_VARIABLE).ok().and_then(|id| Pid::from_raw(id.parse().ok()?)) else {
        return;
    };
    std::thread::spawn(move || {
        while rustix::process::getppid() == Some(parent) {
            std::thread::sleep(Duration::from_millis(200));
        }
        std::process::exit(1);
    });
}

/// Whether this process is a node's standing producer or circuit.
pub fn is_standing() -> bool {
    std::env::var_os(PARENT_VARIABLE).is_some()
}
