//! The names that `cubecl-cuda` imports from `cubecl-llvm`, with no compiler behind them.
//!
//! The real crate downloads LLVM while it builds. Fulmen turns on CubeCL's `cuda-cpp` feature, which
//! compiles kernels with NVRTC, so the CUDA runtime never selects the compiler declared here.

use std::ffi::c_char;

use cubecl_core::ir::nvidia::SmArch;
use cubecl_core::prelude::KernelDefinition;
use cubecl_runtime::compiler::CompilationError;
use cubecl_runtime::kernel::BufferIOAttr;

use crate::nvptx::ptx_version::PtxVersion;

fn llvm_was_selected() -> ! {
    unreachable!("this build has no LLVM; CubeCL's `cuda-cpp` feature must stay on")
}

#[derive(Clone, Copy, Debug)]
pub enum LlvmTarget {
    Nvptx,
}

#[derive(Clone, Debug)]
pub struct PlironCompiler {
    pub target: LlvmTarget,
}

impl PlironCompiler {
    pub fn lang_tag(&self) -> &'static str {
        "llvm"
    }

    pub fn compile(
        &mut self,
        _kernel: KernelDefinition,
        _options: &PlironOptions,
    ) -> Result<PlironArtifact, CompilationError> {
        llvm_was_selected()
    }
}

#[derive(Default)]
pub struct PlironOptions {
    pub arch: Option<()>,
    pub grid_constants: bool,
    pub ptx_version: Option<PtxVersion>,
    pub sm_arch: Option<SmArch>,
}

#[non_exhaustive]
pub enum PlironArtifact {
    NvptxCode(NvptxModule),
}

#[derive(Debug)]
pub struct NvptxModule {
    pub io: Vec<BufferIOAttr>,
    pub ir: String,
    pub ptx: Vec<c_char>,
    pub shared_memory_size: usize,
}

pub mod nvptx {
    pub mod ptx_version {
        use std::fmt;

        /// Has no values: only LLVM emits PTX of a chosen version.
        #[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
        pub enum PtxVersion {}

        impl PtxVersion {
            pub fn for_driver(_driver_version: i32) -> Option<Self> {
                None
            }
        }

        impl fmt::Display for PtxVersion {
            fn fmt(&self, _formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                match *self {}
            }
        }
    }
}

pub mod shared {
    pub mod lowered_features {
        use cubecl_core::ir::DeviceProperties;

        pub enum GpuTarget {
            Nvptx,
        }

        pub fn restrict_features(_properties: &mut DeviceProperties, _target: GpuTarget) {
            crate::llvm_was_selected()
        }
    }
}
