//! Text in, text out, for each thing that the crate reads.

mod circuits;
mod random;

/// Runs `test` on the stack that a tokio worker has, whatever the environment asks for.
fn on_small_stack(test: impl FnOnce() + Send + 'static) {
    std::thread::Builder::new().stack_size(2 << 20).spawn(test).unwrap().join().unwrap();
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T, impl std::fmt::Display>, wanted: &str) {
    match outcome {
        Ok(value) => panic!("expected `{wanted}`, but got {value:?}"),
        Err(error) => assert!(error.to_string().contains(wanted), "expected `{wanted}` in: {error}"),
    }
}
