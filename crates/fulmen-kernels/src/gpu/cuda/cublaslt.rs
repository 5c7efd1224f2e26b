//! NVIDIA's cuBLASLt, for matmuls of `bf16` or FP8 operands with sums in `f32`.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::cublaslt::result::{self as lt, CublasError};
use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::{
    CUBLASLT_MATMUL_DESC_TRANSA, CUBLASLT_MATMUL_DESC_TRANSB,
};
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t as PreferenceAttribute;
use cudarc::cublaslt::sys::cudaDataType::{CUDA_R_8F_E4M3, CUDA_R_16BF, CUDA_R_32F};
use cudarc::cublaslt::sys::{self, cublasComputeType_t};
use cudarc::driver::DriverError;

use super::launch::Address;
use super::matrix::Element;
use super::stream::SideStream;

/// The size of the library's scratch memory, as NVIDIA recommends for Hopper and later GPUs.
const WORKSPACE_BYTES: usize = 32 << 20;
/// The most plans that are cached. A plan is the descriptors and the algorithm for one shape of
/// matmul. Each number of tokens has its own plans, so a long-lived server can reach this limit,
/// and the cache is then emptied. Making a plan takes microseconds.
const MAX_PLANS: usize = 4096;
/// The values of `cublasOperation_t`, which cudarc binds only with the classic cuBLAS.
const CUBLAS_OP_N: i32 = 0;
const CUBLAS_OP_T: i32 = 1;

/// Why the library, or the stream for it, could not be set up.
#[derive(Debug, thiserror::Error)]
pub enum CublasLtError {
    #[error("{:?}", .0.0)]
    Driver(#[from] DriverError),
    #[error("{:?}", .0.0)]
    Library(#[from] CublasError),
}

/// The library's state for one GPU.
pub struct CublasLt {
    handle: sys::cublasLtHandle_t,
    /// The device address of the library's scratch memory. Like the handle, it lasts as long as the
    /// process.
    workspace: u64,
    plans: HashMap<GemmShape, GemmPlan>,
}

// SAFETY: cuBLASLt's handles and descriptors are tied to no thread, and a mutex keeps their uses
// apart.
unsafe impl Send for CublasLt {}

impl CublasLt {
    /// Sets the library up for the GPU whose context is current.
    pub fn new() -> Result<Self, CublasLtError> {
        let handle = lt::create_handle()?;
        // SAFETY: only the library reads this memory, after it has written it.
        let workspace = unsafe { cudarc::driver::result::malloc_sync(WORKSPACE_BYTES) }?;
        Ok(Self {
            handle,
            workspace,
            plans: HashMap::new(),
        })
    }

    /// Puts `D = alpha · op(A) · op(B) + beta · D` on `stream`, which must always be the same, as
    /// the workspace is shared.
    ///
    /// # Safety
    /// Each address must be that of a contiguous matrix of the size and type that `shape` gives it.
    pub unsafe fn matmul(
        &mut self,
        shape: GemmShape,
        addresses: GemmAddresses,
        alpha: f32,
        beta: f32,
        stream: &SideStream,
    ) -> Result<(), CublasError> {
        if self.plans.len() >= MAX_PLANS {
            self.plans.clear();
        }
        let plan = match self.plans.entry(shape) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(slot) => slot.insert(GemmPlan::new(self.handle, shape)?),
        };
        // SAFETY: the plan was made for `shape`, and the caller vouches for the addresses. With a
        // `beta` of zero, the output is only written.
        unsafe {
            lt::matmul(
                self.handle,
                plan.operation,
                (&raw const alpha).cast(),
                (&raw const beta).cast(),
                addresses.a as *const c_void,
                plan.a,
                addresses.b as *const c_void,
                plan.b,
                addresses.d as *const c_void,
                plan.d,
                addresses.d as *mut c_void,
                plan.d,
                &plan.algorithm,
                self.workspace as *mut c_void,
                WORKSPACE_BYTES,
                stream.raw().cast(),
            )
        }
    }
}

/// One product in cuBLAS's terms: `D = op(A) · op(B)`, where `D` is `m × n`, the sums have `k`
/// terms, and matrices are stored by columns.
///
/// FP8 operands get no scales, which the library takes for 1. They need `A` transposed and `B` not,
/// and an `m` and a `k` that are multiples of 16.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub struct GemmShape {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub transposes_a: bool,
    pub transposes_b: bool,
    pub operands: Element,
    pub result: Element,
}

/// Where the matrices of a [`GemmShape`] are.
#[derive(Clone, Copy)]
pub struct GemmAddresses {
    pub a: Address,
    pub b: Address,
    pub d: Address,
}

/// The descriptors of one shape, and the algorithm that the library recommends for it.
struct GemmPlan {
    operation: sys::cublasLtMatmulDesc_t,
    preference: sys::cublasLtMatmulPreference_t,
    a: sys::cublasLtMatrixLayout_t,
    b: sys::cublasLtMatrixLayout_t,
    d: sys::cublasLtMatrixLayout_t,
    algorithm: sys::cublasLtMatmulAlgo_t,
}

impl GemmPlan {
    fn new(handle: sys::cublasLtHandle_t, shape: GemmShape) -> Result<Self, CublasError> {
        let GemmShape {
            m,
            n,
            k,
            transposes_a,
            transposes_b,
            operands,
            result,
        } = shape;
        // The plan is filled step by step, so that a failure drops the descriptors that exist.
        let mut plan = Self {
            operation: lt::create_matmul_desc(cublasComputeType_t::CUBLAS_COMPUTE_32F, CUDA_R_32F)?,
            preference: null_mut(),
            a: null_mut(),
            b: null_mut(),
            d: null_mut(),
            algorithm: sys::cublasLtMatmulAlgo_t { data: [0; 8] },
        };
        plan.a = layout(operands, m, k, transposes_a)?;
        plan.b = layout(operands, k, n, transposes_b)?;
        plan.d = layout(result, m, n, false)?;
        plan.preference = lt::create_matmul_pref()?;

        for (attribute, is_transposed) in [
            (CUBLASLT_MATMUL_DESC_TRANSA, transposes_a),
            (CUBLASLT_MATMUL_DESC_TRANSB, transposes_b),
        ] {
            let operation = if is_transposed {
                CUBLAS_OP_T
            } else {
                CUBLAS_OP_N
            };
            let value = (&raw const operation).cast();
            // SAFETY: the descriptor is live, and both attributes are an `i32`.
            unsafe {
                lt::set_matmul_desc_attribute(plan.operation, attribute, value, size_of::<i32>())
            }?;
        }
        let workspace_bytes = WORKSPACE_BYTES as u64;
        // SAFETY: the preference is live, and this attribute is a `u64`.
        unsafe {
            lt::set_matmul_pref_attribute(
                plan.preference,
                PreferenceAttribute::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                (&raw const workspace_bytes).cast(),
                size_of::<u64>(),
            )
        }?;
        // SAFETY: the handle and all descriptors are live.
        let best = unsafe {
            lt::get_matmul_algo_heuristic(
                handle,
                plan.operation,
                plan.a,
                plan.b,
                plan.d,
                plan.d,
                plan.preference,
            )
        }?;
        plan.algorithm = best.algo;
        Ok(plan)
    }
}

/// Describes a contiguous matrix that is `rows × columns` after any transposition.
fn layout(
    element: Element,
    rows: usize,
    columns: usize,
    is_transposed: bool,
) -> Result<sys::cublasLtMatrixLayout_t, CublasError> {
    let stored_rows = if is_transposed { columns } else { rows };
    let stored_columns = if is_transposed { rows } else { columns };
    let data_type = match element {
        Element::F32 => CUDA_R_32F,
        Element::Bf16 => CUDA_R_16BF,
        Element::Fp8 => CUDA_R_8F_E4M3,
    };
    lt::create_matrix_layout(
        data_type,
        stored_rows as u64,
        stored_columns as u64,
        stored_rows as i64,
    )
}

impl Drop for GemmPlan {
    fn drop(&mut self) {
        // SAFETY: the plan owns each descriptor that is not null. A queued product no longer needs
        // them.
        unsafe {
            _ = lt::destroy_matmul_desc(self.operation);
            if !self.preference.is_null() {
                _ = lt::destroy_matmul_pref(self.preference);
            }
            for layout in [self.a, self.b, self.d] {
                if !layout.is_null() {
                    _ = lt::destroy_matrix_layout(layout);
                }
            }
        }
    }
}
