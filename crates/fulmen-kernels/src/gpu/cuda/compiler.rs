//! Compiles the kernels in the folder `kernels` with NVRTC, NVIDIA's run-time compiler, and keeps
//! them in memory and on disk.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::fmt::Write;
use std::fs;

use cudarc::driver::result as driver;
use cudarc::driver::sys::CUfunction;
use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
use cudarc::nvrtc::result as nvrtc;
use fulmen_formats::{sha256, write_atomically};

use super::buffer::Failure;
use crate::gpu::runtime;

/// What every kernel's source starts with.
const COMMON_SOURCES: [&str; 2] = [
    include_str!("kernels/numbers.cuh"),
    include_str!("kernels/matrix.cuh"),
];

/// One of the `.cu` files. Its kernel takes a single struct, which the file calls `Arguments`.
pub struct KernelSource {
    /// The name of the file, and of its `__global__` function.
    pub name: &'static str,
    /// The further headers that it needs, and then the file itself.
    pub parts: &'static [&'static str],
}

/// A kernel with the sizes that are compiled into it. None of them depends on the number of tokens,
/// so a prompt of a new length compiles nothing.
pub struct Kernel<'a> {
    pub source: &'a KernelSource,
    /// The threads in a block, which the source knows as `THREADS`.
    pub threads: usize,
    /// The name and the value of each other constant.
    pub constants: &'a [(&'static str, usize)],
    pub shared_bytes: usize,
}

impl Kernel<'_> {
    fn full_source(&self, argument_bytes: usize) -> String {
        let mut source = String::new();
        for (name, value) in [("THREADS", self.threads)].iter().chain(self.constants) {
            _ = writeln!(source, "constexpr unsigned {name} = {value};");
        }
        source.extend(COMMON_SOURCES.iter().chain(self.source.parts).copied());
        // No compiler sees both the Rust struct and the C++ one, so at least their sizes must
        // agree.
        _ = writeln!(
            source,
            "static_assert(sizeof(Arguments) == {argument_bytes}, \"the host's struct differs\");"
        );
        source
    }
}

/// The kernels that have been loaded onto one GPU. They stay for as long as the process runs.
pub struct KernelCache {
    /// The 90 of `sm_90`.
    architecture: i32,
    /// By the kernel's name, and the values of its constants.
    functions: HashMap<(&'static str, Vec<usize>), CUfunction>,
}

// SAFETY: a function belongs to a context, and to no thread.
unsafe impl Send for KernelCache {}

impl KernelCache {
    pub fn new(architecture: i32) -> Self {
        Self {
            architecture,
            functions: HashMap::new(),
        }
    }

    /// Loads the kernel, unless it has been loaded before. The GPU's context must be current.
    pub fn function(
        &mut self,
        kernel: &Kernel,
        argument_bytes: usize,
    ) -> Result<CUfunction, Failure> {
        let values = kernel.constants.iter().map(|&(_, value)| value);
        let key = (kernel.source.name, values.chain([kernel.threads]).collect());
        if let Some(&function) = self.functions.get(&key) {
            return Ok(function);
        }
        let ptx = self.ptx(kernel.source.name, &kernel.full_source(argument_bytes))?;
        let name = CString::new(kernel.source.name).expect("a name has no NUL");
        // SAFETY: the PTX ends with a NUL, and the module is never unloaded.
        let function = unsafe {
            let module = driver::module::load_data(ptx.as_ptr().cast())?;
            let function = driver::module::get_function(module, name)?;
            // Without this, a block may have only 48 KiB.
            driver::function::set_function_attribute(
                function,
                CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                kernel.shared_bytes as i32,
            )?;
            function
        };
        self.functions.insert(key, function);
        Ok(function)
    }

    /// Reads the kernel's PTX from the cache on disk, or compiles and stores it.
    fn ptx(&self, name: &str, source: &str) -> Result<CString, Failure> {
        let option = format!("--gpu-architecture=compute_{}", self.architecture);
        let folder = runtime::kernel_cache().root().join(runtime::cache_name());
        let path = folder.join(format!(
            "{name}-{}.ptx",
            &sha256([&option, source].concat())[..16]
        ));
        if let Ok(stored) = fs::read(&path)
            && let Ok(ptx) = CString::new(stored)
        {
            return Ok(ptx);
        }
        let ptx = compile(name, source, &option).map_err(Failure::of)?;
        // A cache that cannot be written only makes the next start slower.
        _ = fs::create_dir_all(&folder);
        _ = write_atomically(&path, |file| file.write_all(ptx.as_bytes()));
        Ok(ptx)
    }
}

/// Why a kernel did not compile.
#[derive(Debug, thiserror::Error)]
#[error("NVRTC cannot compile {kernel}: {status} {log}")]
struct CompileError {
    kernel: String,
    status: nvrtc::NvrtcError,
    /// The compiler's complaints, if it gave any.
    log: String,
}

/// Returns the PTX of the kernel `name`.
fn compile(name: &str, source: &str, architecture_option: &str) -> Result<CString, CompileError> {
    let failed = |status, log| CompileError {
        kernel: name.to_owned(),
        status,
        log,
    };
    let source = CString::new(source).expect("the sources have no NUL");
    let mut program =
        nvrtc::create_program(&source, None).map_err(|status| failed(status, String::new()))?;
    // SAFETY: the program and its source are live until the program is destroyed below, and NVRTC
    // ends each of its texts with a NUL.
    unsafe {
        let options = [architecture_option, "--std=c++17"];
        let compiled = nvrtc::compile_program(program, &options);
        let ptx = match compiled.and_then(|()| nvrtc::get_ptx(program)) {
            Ok(ptx) => Ok(CStr::from_ptr(ptx.as_ptr()).to_owned()),
            Err(status) => {
                let log = nvrtc::get_program_log(program)
                    .map(|log| CStr::from_ptr(log.as_ptr()).to_string_lossy().into_owned());
                Err(failed(status, log.unwrap_or_default()))
            }
        };
        // cudarc's own `destroy_program` does the same through a pointer that is not mutable.
        cudarc::nvrtc::sys::nvrtcDestroyProgram(&mut program);
        ptx
    }
}
