//! The module `fulmen._native`, on which the package in `python/fulmen` is built. That folder's
//! `_native.pyi` declares these items.
//!
//! The calls here block, with the GIL released. The package runs the long ones on a worker thread,
//! and meanwhile asks for their messages and their progress.

mod commands;
mod failure;
mod host;
mod model;
mod tables;

use pyo3::prelude::*;

// Each op of a forward pass allocates and frees megabytes, which is slow with glibc's allocator.
// Python's own memory is not affected.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[pymodule]
#[pyo3(name = "_native")]
fn native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add("Failure", module.py().get_type::<failure::Failure>())?;
    module.add_class::<model::Model>()?;
    module.add_class::<host::Task>()?;
    commands::add_functions(module)?;
    host::add_functions(module)?;
    tables::add_functions(module)
}
