//! Internal to Hourglass: HCDL, the circuit language.
//!
//! Nothing here does IO or reads a clock.
//!
//! ```
//! use hourglass_hcdl::{Circuit, HcdlLimits, Realization};
//!
//! let text = r#"<circuit><consumer><producer topic="vitals"/></consumer></circuit>"#;
//! let circuit = Circuit::parse(text, &HcdlLimits::default())?;
//! assert_eq!(circuit.realization(), Realization::Unrealized);
//! assert_eq!(Circuit::parse(&circuit.to_string(), &HcdlLimits::default())?, circuit);
//! # Ok::<(), hourglass_model::Diagnostics>(())
//! ```

mod circuit;

pub use circuit::{Circuit, Consumer, HcdlLimits, Node, NodeKind, Query, Realization, Selector};
