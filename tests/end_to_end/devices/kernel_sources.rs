//! Rules for the source of the GPU's kernels, which hold in every build.

use std::fs;
use std::path::Path;

use crate::support::repository;

/// A function that CubeCL compiles for the device.
pub struct DeviceFunction {
    pub name: String,
    /// The source text that follows `#[cube`, up to the function's closing brace.
    source: String,
}

impl DeviceFunction {
    /// Whether the host launches it. The others are called by kernels.
    pub fn is_kernel(&self) -> bool {
        self.source.starts_with("(launch")
    }
}

/// Every `#[cube]` function in the GPU backend's source files.
pub fn device_functions() -> Vec<DeviceFunction> {
    functions_under(Path::new(&repository("crates/fulmen-kernels/src/gpu")))
}

/// The names of the kernels that are written in CUDA C++. Each has a `.cu` file of that name.
#[cfg(feature = "cuda")]
pub fn cuda_cpp_kernels() -> Vec<String> {
    let folder = repository("crates/fulmen-kernels/src/gpu/cuda/kernels");
    let kernels: Vec<String> = crate::support::names_in(&folder)
        .iter()
        .filter_map(|file| file.strip_suffix(".cu"))
        .map(String::from)
        .collect();
    assert!(kernels.len() > 5, "the search found only {kernels:?}");
    kernels
}

fn functions_under(folder: &Path) -> Vec<DeviceFunction> {
    let mut functions = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            functions.extend(functions_under(&path));
            continue;
        }
        if path.extension() != Some("rs".as_ref()) {
            continue;
        }
        for rest in fs::read_to_string(path).unwrap().split("#[cube").skip(1) {
            let (source, _) = rest.split_once("\n}\n").unwrap();
            let (_, signature) = source.split_once("fn ").unwrap();
            let (name, _) = signature.split_once(['(', '<']).unwrap();
            functions.push(DeviceFunction {
                name: name.into(),
                source: source.into(),
            });
        }
    }
    functions
}

/// CUDA pads allocations and WebGPU does not, so a kernel that used a buffer's length would be
/// wrong on one backend and right on the other.
#[test]
fn no_kernel_takes_a_size_from_a_buffer() {
    let functions = device_functions();
    let kernel_count = functions
        .iter()
        .filter(|function| function.is_kernel())
        .count();
    assert!(
        kernel_count > 10,
        "the search found only {kernel_count} kernels"
    );
    for function in functions {
        for call in [".len()", ".buffer_len()", ".is_empty()"] {
            assert!(
                !function.source.contains(call),
                "{} calls {call}; pass the size to it",
                function.name
            );
        }
    }
}
