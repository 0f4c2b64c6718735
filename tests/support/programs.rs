//! Programs from outside the project, and skipping a test that needs one which is missing.

use std::io::Write;
use std::path::PathBuf;

/// Debian puts servers where a user's `PATH` does not look.
pub fn find_program(program: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut places = std::env::split_paths(&path).chain(["/usr/sbin".into(), "/usr/local/sbin".into()]);
    places.find_map(|place| Some(place.join(program)).filter(|path| path.is_file()))
}

/// If one is missing, says that the test is skipped.
pub fn has_programs(programs: &[&str]) -> bool {
    let missing = programs.iter().find(|program| find_program(program).is_none());
    missing.map_or(Some(()), |missing| skip(&format!("{missing} is not installed"))).is_some()
}

/// Under `HOURGLASS_NO_SKIPS` the test fails instead.
pub fn skip<T>(why: &str) -> Option<T> {
    assert!(std::env::var_os("HOURGLASS_NO_SKIPS").is_none(), "{why}");
    // The test harness would swallow `eprintln!`.
    let _ = writeln!(std::io::stderr(), "skipped {}: {why}", std::thread::current().name()?);
    None
}
