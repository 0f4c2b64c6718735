//! Everything that a node keeps.
//!
//! ```text
//! DATA_DIR/lock           held for as long as a node runs here
//! DATA_DIR/identity.key   the node's secret key
//! DATA_DIR/copy-of-identity.key   the same again, for `salvage`
//! DATA_DIR/log/           the provider's files: the disk seam
//! DATA_DIR/registry/      a core's share of the registry, in sled; it can be rebuilt
//! DATA_DIR/standing/      the bookmarks, batches and spools of the config's connectors
//! ```

mod data_dir;
mod disk;
mod identity;
mod open_files;
mod salvage;
mod share;
mod syncer;

pub(crate) use data_dir::DataDir;
pub(crate) use disk::FileDisk;
pub(crate) use open_files::OpenFiles;
pub use salvage::salvage;
pub(crate) use share::ShareStore;
pub(crate) use syncer::Syncer;
