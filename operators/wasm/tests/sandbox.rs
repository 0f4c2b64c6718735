//! The ABI, the limits, and saving and loading.

use hourglass_wasm::{Instance, Item, Limits, Module, binary_of};

const LIMITS: Limits = Limits { memory_bytes: 1 << 20, fuel: 100_000, item_bytes: 1000 };

fn module(rest: &str, on_item: &str) -> Result<Module, String> {
    let text = format!(
        r#"(module
          (import "hourglass" "read" (func $read (param i32 i32) (result i32)))
          (import "hourglass" "producer" (func $producer (param i32 i32) (result i32)))
          (import "hourglass" "emit" (func $emit (param i32 i32)))
          (import "hourglass" "fail" (func $fail (param i32 i32)))
          {rest} (memory (export "memory") 1)
          (func (export "on_item") (param $input i32) (param $length i32) (param $time i64) {on_item}))"#
    );
    Module::compile(&binary_of(text.as_bytes())?)
}

fn give(instance: &mut Instance, payload: &[u8]) -> Result<Vec<Vec<u8>>, String> {
    instance.consume(Item { input: 0, producer: "amb/s", time: 0, payload }).map(|(outputs, _)| outputs)
}

#[test]
fn a_module_reads_its_config_its_item_and_whose_that_is() {
    let init = r#"(func (export "init") (param i32) (drop (call $read (i32.const 0) (i32.const 2))))"#;
    let on_item = "(drop (call $producer (i32.const 2) (i32.const 99)))
        (call $emit (i32.const 0) (i32.add (i32.const 7) (call $read (i32.const 7) (i32.const 99))))";
    let mut instance = Instance::start(&module(init, on_item).unwrap(), "abc", LIMITS).unwrap();
    assert_eq!(give(&mut instance, b"!!").unwrap(), [b"abamb/s!!"]);
}

#[test]
fn a_module_that_misbehaves_is_stopped_with_the_cause() {
    for (rest, on_item, cause) in [
        ("", "(loop (br 0))", "--wasm-fuel of 100000"),
        ("", "(loop (drop (call $read (i32.const 0) (i32.const 9))) (br 0))", "--wasm-fuel"),
        ("", "unreachable", "trapped: wasm `unreachable`"),
        ("(func $deep (call $deep))", "(call $deep)", "stack"),
        ("", "(drop (memory.grow (i32.const 100)))", "--max-wasm-memory of 1 MiB"),
        ("", "(call $emit (i32.const -1) (i32.const 9))", "out of bounds"),
        ("", "(call $emit (i32.const 0) (i32.const 1001))", "--max-item-size"),
        (r#"(data (i32.const 0) "no temp")"#, "(call $fail (i32.const 0) (i32.const 7))", "gave up: no temp"),
        (r#"(func (export "stateless"))"#, "(loop (call $emit (i32.const 0) (i32.const 1)) (br 0))", "only once"),
        ("(func $spin (loop (br 0))) (start $spin)", "", "--wasm-fuel"),
        (r#"(func (export "init") (param i32) (call $emit (i32.const 0) (i32.const 1)))"#, "", "in `init`"),
        ("(table 4000000000 funcref)", "", "table of more than"),
        (r#"(import "wasi_snapshot_preview1" "fd_write" (func))"#, "", "imports `wasi_snapshot_preview1.fd_write`"),
        ("(table 1 funcref)", "(table.set (i32.const 0) (ref.null func))", "changes a table"),
        ("", "(i32.const 1)", "not valid"),
        ("", "(i32.nonsense)", "line 7"),
    ] {
        let outcome = module(rest, on_item).and_then(|it| give(&mut Instance::start(&it, "", LIMITS)?, b"1"));
        let message = outcome.unwrap_err();
        assert!(message.contains(cause), "{rest} {on_item}: {message}");
    }
}

/// Grows now and then, writes all over its memory, and emits a sum of all that it ever wrote.
const SCRIBBLE: &str = "(local $at i32)
    (if (i32.eq (local.get $length) (i32.const 3)) (then (if (i32.lt_u (memory.size) (i32.const 9)) (then (drop (memory.grow (i32.const 1)))))))
    (global.set $sum (i64.add (i64.mul (global.get $sum) (i64.const 6364136223846793005)) (i64.const 1)))
    (global.set $mean (f64.add (global.get $mean) (f64.const 0.3)))
    (local.set $at (i32.mul (i32.const 2048) (i32.rem_u (i32.wrap_i64 (i64.shr_u (global.get $sum) (i64.const 40))) (i32.mul (memory.size) (i32.const 32)))))
    (global.set $sum (i64.add (global.get $sum) (i64.add (i64.load (local.get $at)) (i64.reinterpret_f64 (global.get $mean)))))
    (i64.store (local.get $at) (select (global.get $sum) (i64.const 0) (local.get $length)))
    (i64.store (i32.const 8) (global.get $sum))
    (call $emit (i32.const 8) (i32.const 8))";

#[test]
fn a_copy_that_is_made_from_the_pieces_goes_on_just_as_the_original() {
    let globals =
        "(global $sum (mut i64) (i64.const 1)) (global i32 (i32.const 5)) (global $mean (mut f64) (f64.const 0))";
    let module = module(globals, SCRIBBLE).unwrap();
    let start = || Instance::start(&module, "", LIMITS).unwrap();
    let mut original = start();
    let mut copy = start();
    let mut pieces = Vec::new();
    for round in 0..60 {
        for length in 0..round % 17 {
            let payload = vec![0; length % 5];
            assert_eq!(give(&mut copy, &payload), give(&mut original, &payload), "round {round}");
        }
        if round % 7 == 6 {
            pieces.clear();
        }
        pieces.extend(copy.save(pieces.is_empty()));
        copy = start();
        for piece in pieces.iter() {
            copy.load(piece).unwrap();
        }
    }
    assert_eq!((copy.save(false).len(), copy.memory_bytes()), (1, 9 << 16));
    for piece in [&[][..], &[0, 1], &[1, 255, 255, 255, 255], &[2]] {
        assert!(copy.load(piece).is_err());
    }
}
