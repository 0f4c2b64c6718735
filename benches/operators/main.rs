//! Placing and moving operators. `docs/reference/performance.md` has the method and the figures.
//!
//! `cargo bench --bench operators -- [placement MATRIX.tsv...] [moves]`

mod moves;
mod placement;

type Outcome<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn main() -> Outcome<()> {
    let words = std::env::args().skip(1).filter(|argument| !argument.starts_with('-'));
    let (trials, matrices): (Vec<_>, Vec<_>) = words.partition(|word| ["placement", "moves"].contains(&word.as_str()));
    let is_chosen = |name: &str| trials.is_empty() || trials.iter().any(|it| it == name);
    if is_chosen("placement") {
        placement::run(&matrices)?;
    }
    if is_chosen("moves") {
        moves::run()?;
    }
    Ok(())
}
