//! The implementations of the ops, and the settings of each.
//!
//! Every op is one `match` on [`Backend`]. A backend that has no kernel for an op, or none for the
//! inputs at hand, runs the reference implementation on its own device.
//!
//! An *op* is one tensor operation, such as a linear layer or attention. The *int16 GEMM* is a
//! matmul whose operands are rounded to 16-bit integers.

#[cfg(feature = "gpu")]
use burn::tensor::DType;
use fulmen_formats::Encoding;
use fulmen_simd::Isa;

/// Which implementation of the ops runs.
#[derive(Clone, Copy, Debug)]
pub enum Backend {
    /// Only Burn's built-in operations, on any device. The other backends are checked against this
    /// one.
    Reference,
    /// Fulmen's fused SIMD kernels for the CPU.
    Cpu(CpuBackend),
    /// Fulmen's CubeCL kernels, on CUDA or WebGPU.
    #[cfg(feature = "gpu")]
    Gpu(GpuBackend),
}

/// The settings of the CPU backend.
#[derive(Clone, Copy, Debug)]
pub struct CpuBackend {
    /// The instruction set that the kernels use.
    pub isa: Isa,
    /// Whether matmuls with block-quantized weights run in 16-bit integers instead of `f32`.
    pub int16_gemm: bool,
}

/// The arithmetic of one matmul on the CPU backend.
#[derive(Clone, Copy, Debug)]
pub(crate) enum GemmKind {
    Float,
    Int16,
}

/// The settings of the GPU backend.
#[cfg(feature = "gpu")]
#[derive(Clone, Copy, Debug)]
pub struct GpuBackend {
    /// The type that the operands of linear layers are cast to.
    pub matmul_dtype: MatmulDType,
    /// Whether the GPU also multiplies FP8 operands on tensor cores.
    pub has_fp8_tensor_cores: bool,
    /// Whether the fused ops have kernels of their own, which have no backward pass. Otherwise each
    /// runs its plain sequence of ops.
    pub fuses_ops: bool,
    /// Whether quantized weights are unpacked to `bf16` once, when they are loaded, instead of for
    /// each matmul.
    pub unpacks_at_load: bool,
}

#[cfg(feature = "gpu")]
impl GpuBackend {
    /// CubeCL's kernels alone, in `f32` throughout.
    pub(crate) const EXACT: Self = Self {
        matmul_dtype: MatmulDType::F32,
        has_fp8_tensor_cores: false,
        fuses_ops: false,
        unpacks_at_load: false,
    };
}

/// The element type of the operands of a matmul on a GPU.
#[cfg(feature = "gpu")]
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum MatmulDType {
    /// 32-bit floats, multiplied without tensor cores.
    F32,
    /// `bf16`, multiplied on tensor cores.
    Bf16,
}

impl Backend {
    /// The name that `doctor`, `bench` and the server's health report show for the kernels in use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Reference => "plain",
            Self::Cpu(cpu) => cpu.isa.name(),
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => match gpu.matmul_dtype {
                MatmulDType::F32 => "cubecl",
                MatmulDType::Bf16 => "cubecl-bf16",
            },
        }
    }

    /// Whether this is the GPU backend.
    pub fn is_gpu(self) -> bool {
        match self {
            Self::Reference | Self::Cpu(_) => false,
            #[cfg(feature = "gpu")]
            Self::Gpu(_) => true,
        }
    }

    /// Whether linear layers run on a GPU's tensor cores, in `bf16`.
    pub fn uses_tensor_cores(self) -> bool {
        match self {
            Self::Reference | Self::Cpu(_) => false,
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => gpu.matmul_dtype == MatmulDType::Bf16,
        }
    }

    /// Whether this is a GPU that multiplies FP8 operands on tensor cores.
    pub fn has_fp8_tensor_cores(self) -> bool {
        match self {
            Self::Reference | Self::Cpu(_) => false,
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => gpu.has_fp8_tensor_cores,
        }
    }
}

impl CpuBackend {
    /// Whether matmuls with weights of this encoding run in 16-bit integers. Float and FP8 weights,
    /// which are not stored in blocks, are always multiplied in `f32`.
    pub(crate) fn uses_int16_gemm(self, encoding: Encoding) -> bool {
        self.int16_gemm && encoding.block_values() > 1
    }
}

#[cfg(feature = "gpu")]
impl From<MatmulDType> for DType {
    fn from(dtype: MatmulDType) -> Self {
        match dtype {
            MatmulDType::F32 => Self::F32,
            MatmulDType::Bf16 => Self::BF16,
        }
    }
}
