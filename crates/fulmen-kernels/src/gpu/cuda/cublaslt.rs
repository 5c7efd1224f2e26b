//! Matrix multiplication of `bf16` operands with `f32` accumulation and results, by NVIDIA's
//! cuBLASLt.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use cubecl::server::ServerError;
use cudarc::cublaslt::result::{self as lt, CublasError};
use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::{
    CUBLASLT_MATMUL_DESC_TRANSA, CUBLASLT_MATMUL_DESC_TRANSB,
};
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
use cudarc::cublaslt::sys::cudaDataType::{CUDA_R_16BF, CUDA_R_32F};
use cudarc::cublaslt::sys::{self, cublasComputeType_t};
use cudarc::driver::DriverError;

use super::DevicePointer;
use super::stream::SideStream;
use crate::gpu::buffer::GpuBuffer;

/// The size of the library's scratch memory, as NVIDIA recommends for Hopper and later GPUs.
const WORKSPACE_BYTES: usize = 32 << 20;
/// The most plans that are cached. A plan is the descriptors and the algorithm for one shape of
/// matmul. Each number of tokens has its own plans, so a long-lived server can reach this limit,
/// and the cache is then emptied. Making a plan takes microseconds.
const MAX_PLANS: usize = 4096;
/// The values of `cublasOperation_t`, which cudarc binds only with the classic cuBLAS.
const CUBLAS_OP_N: i32 = 0;
const CUBLAS_OP_T: i32 = 1;

/// The library's state for each GPU that has been opened, by the GPU's index.
static OPENED: Mutex<BTreeMap<usize, Arc<Mutex<CublasLt>>>> = Mutex::new(BTreeMap::new());

#[derive(Debug, thiserror::Error)]
pub enum MatmulError {
    /// Earlier work failed, or the result could not be allocated.
    #[error(transparent)]
    Buffer(#[from] Box<ServerError>),
    #[error("{:?}", .0.0)]
    Driver(#[from] DriverError),
    #[error("{:?}", .0.0)]
    Library(#[from] CublasError),
}

/// Prepares cuBLASLt for the GPU with this index. The library must have been
/// [found](super::requirements::cublaslt).
pub fn open(index: usize) -> Result<(), MatmulError> {
    let mut opened = OPENED.lock().expect("nothing panics under this lock");
    if let std::collections::btree_map::Entry::Vacant(slot) = opened.entry(index) {
        slot.insert(Arc::new(Mutex::new(CublasLt::new(index)?)));
    }
    Ok(())
}

/// Queues `output = left · rightᵀ` on the GPU with this index, in order with CubeCL's kernels
/// before and after it.
///
/// # Shapes
/// - `left`: `[rows, depth]` and `right`: `[columns, depth]`, in `bf16`; either may be a transposed
///   view
/// - `output`: `[rows, columns]`, in `f32`
pub fn matmul(
    index: usize,
    left: &GpuBuffer,
    right: &GpuBuffer,
    output: &GpuBuffer,
) -> Result<(), MatmulError> {
    let library = OPENED.lock().expect("nothing panics under this lock")[&index].clone();
    // CubeCL hands launches to the driver from a thread of its own. A task on that thread runs
    // after the launches that were queued before it, and gets the three addresses without a round
    // trip for each.
    let task = || {
        library
            .lock()
            .expect("nothing panics under this lock")
            .matmul(left, right, output)
    };
    output.client().exclusive(task).map_err(Box::new)?
}

struct CublasLt {
    handle: sys::cublasLtHandle_t,
    stream: SideStream,
    /// The device address of the library's scratch memory. Like the handle, it lasts as long as the
    /// process.
    workspace: u64,
    plans: HashMap<GemmShape, GemmPlan>,
}

// SAFETY: cuBLASLt's handles and descriptors are tied to no thread, and a mutex keeps their uses
// apart.
unsafe impl Send for CublasLt {}

impl CublasLt {
    fn new(index: usize) -> Result<Self, MatmulError> {
        let stream = SideStream::new(index)?;
        let handle = lt::create_handle()?;
        // SAFETY: the stream made its context current. Only the library reads this memory, after it
        // has written it.
        let workspace = unsafe { cudarc::driver::result::malloc_sync(WORKSPACE_BYTES) }?;
        Ok(Self {
            handle,
            stream,
            workspace,
            plans: HashMap::new(),
        })
    }

    fn matmul(
        &mut self,
        left: &GpuBuffer,
        right: &GpuBuffer,
        output: &GpuBuffer,
    ) -> Result<(), MatmulError> {
        let shape = GemmShape::of(left, right);
        let a = DevicePointer::of(right).map_err(Box::new)?;
        let b = DevicePointer::of(left).map_err(Box::new)?;
        let d = DevicePointer::of(output).map_err(Box::new)?;
        if self.plans.len() >= MAX_PLANS {
            self.plans.clear();
        }
        let plan = match self.plans.entry(shape) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(slot) => slot.insert(GemmPlan::new(self.handle, shape)?),
        };
        let alpha = 1.0f32;
        let beta = 0.0f32;

        self.stream.wait_for_cubecl()?;
        // SAFETY: the plan was made from these buffers' sizes, and their memory stays bound until
        // CubeCL's stream has been told to wait for the product. With a `beta` of zero, the output
        // is only written.
        let launched = unsafe {
            lt::matmul(
                self.handle,
                plan.operation,
                (&raw const alpha).cast(),
                (&raw const beta).cast(),
                a.address as *const c_void,
                plan.a,
                b.address as *const c_void,
                plan.b,
                d.address as *const c_void,
                plan.d,
                d.address as *mut c_void,
                plan.d,
                &plan.algorithm,
                self.workspace as *mut c_void,
                WORKSPACE_BYTES,
                self.stream.raw().cast(),
            )
        };
        self.stream.hand_back_to_cubecl()?;
        Ok(launched?)
    }
}

/// One product in cuBLAS's terms: `D = op(A) · op(B)`, where `D` is `m × n` and the sums have `k`
/// terms.
///
/// cuBLAS stores matrices by columns, so it sees each of ours as its transpose. It therefore
/// computes `outputᵀ = right · leftᵀ`, with `right` as `A` and `left` as `B`.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
struct GemmShape {
    m: usize,
    n: usize,
    k: usize,
    transposes_a: bool,
    transposes_b: bool,
}

impl GemmShape {
    fn of(left: &GpuBuffer, right: &GpuBuffer) -> Self {
        let [rows, depth] = left.dims();
        let [columns, right_depth] = right.dims();
        assert_eq!(depth, right_depth, "the operands share their depth");
        Self {
            m: columns,
            n: rows,
            k: depth,
            transposes_a: !right.is_transposed(),
            transposes_b: left.is_transposed(),
        }
    }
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
        plan.a = layout(CUDA_R_16BF, m, k, transposes_a)?;
        plan.b = layout(CUDA_R_16BF, k, n, transposes_b)?;
        plan.d = layout(CUDA_R_32F, m, n, false)?;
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
                CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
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
    element: sys::cudaDataType,
    rows: usize,
    columns: usize,
    is_transposed: bool,
) -> Result<sys::cublasLtMatrixLayout_t, CublasError> {
    let stored_rows = if is_transposed { columns } else { rows };
    let stored_columns = if is_transposed { rows } else { columns };
    lt::create_matrix_layout(
        element,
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
