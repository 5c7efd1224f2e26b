//! Sums of tensors over GPUs, by NVIDIA's NCCL: over those of this process, or over one GPU in each
//! of several processes.
//!
//! The functions are looked up here because cudarc, and so CubeCL, cannot load the library under
//! the only name that NVIDIA's wheels and runtime packages give it, `libnccl.so.2`. The types are
//! cudarc's.
//!
//! A *rank* is one GPU's place in a group of GPUs that communicate.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::{c_char, c_int, c_void};
use std::sync::{Mutex, OnceLock};

use burn::tensor::Tensor;
use cudarc::driver::DriverError;
use cudarc::driver::sys::CUstream;
use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId};

use super::stream::SideStream;
use super::{DevicePointer, installation};
use crate::DeviceError;
use crate::gpu::buffer::GpuBuffer;

/// `ncclResult_t`. It is not an enum here, as a later version may add values.
type NcclStatus = c_int;
const SUCCESS: NcclStatus = 0;
/// The rank that receives the sums.
const ROOT: c_int = 0;
/// How many reductions NCCL gets to fuse at once. Older versions take at most 2,048.
const MAX_GROUPED_CALLS: usize = 1024;

/// The ranks for each list of GPUs that has been used so far. Creating their communicators takes
/// seconds, so they are cached.
static GROUPS: Mutex<BTreeMap<Vec<usize>, Vec<NcclRank>>> = Mutex::new(BTreeMap::new());

/// The functions of the loaded library.
struct Nccl {
    comm_init_all: unsafe extern "C" fn(*mut ncclComm_t, c_int, *const c_int) -> NcclStatus,
    get_unique_id: unsafe extern "C" fn(*mut ncclUniqueId) -> NcclStatus,
    comm_init_rank: unsafe extern "C" fn(*mut ncclComm_t, c_int, ncclUniqueId, c_int) -> NcclStatus,
    all_reduce: unsafe extern "C" fn(
        *const c_void,
        *mut c_void,
        usize,
        ncclDataType_t,
        ncclRedOp_t,
        ncclComm_t,
        CUstream,
    ) -> NcclStatus,
    group_start: unsafe extern "C" fn() -> NcclStatus,
    group_end: unsafe extern "C" fn() -> NcclStatus,
    reduce: unsafe extern "C" fn(
        *const c_void,
        *mut c_void,
        usize,
        ncclDataType_t,
        ncclRedOp_t,
        c_int,
        ncclComm_t,
        CUstream,
    ) -> NcclStatus,
}

fn library() -> Option<&'static Nccl> {
    static LIBRARY: OnceLock<Option<Nccl>> = OnceLock::new();
    let load = || {
        let library = installation::chosen().open_library("nccl", &[2])?.keep();
        // SAFETY: the signatures are those of nccl.h, and the library is never unloaded.
        unsafe {
            Some(Nccl {
                comm_init_all: *library.get("ncclCommInitAll").ok()?,
                get_unique_id: *library.get("ncclGetUniqueId").ok()?,
                comm_init_rank: *library.get("ncclCommInitRank").ok()?,
                all_reduce: *library.get("ncclAllReduce").ok()?,
                group_start: *library.get("ncclGroupStart").ok()?,
                group_end: *library.get("ncclGroupEnd").ok()?,
                reduce: *library.get("ncclReduce").ok()?,
            })
        }
    };
    LIBRARY.get_or_init(load).as_ref()
}

pub fn is_installed() -> bool {
    library().is_some()
}

/// One GPU's communicator within a group of GPUs, and the stream for its reductions.
pub struct NcclRank {
    communicator: ncclComm_t,
    stream: SideStream,
}

// SAFETY: a communicator may be used from any thread, one at a time, and this type is
// not `Sync`.
unsafe impl Send for NcclRank {}

fn check(status: NcclStatus) -> Result<(), DeviceError> {
    match status {
        SUCCESS => Ok(()),
        _ => Err(DeviceError::Failed(format!(
            "NCCL gave error {status}; NCCL_DEBUG=WARN shows why"
        ))),
    }
}

fn driver_failure(error: DriverError) -> DeviceError {
    DeviceError::Failed(format!("{:?}", error.0))
}

fn pointers(buffers: &[GpuBuffer]) -> Result<Vec<DevicePointer>, DeviceError> {
    let all: Result<Vec<_>, _> = buffers.iter().map(DevicePointer::of).collect();
    all.map_err(|error| DeviceError::from_report(&error.to_string()))
}

fn empty_like(buffers: &[GpuBuffer]) -> Vec<GpuBuffer> {
    let empty = |buffer: &GpuBuffer| buffer.new_empty([buffer.num_elements()]);
    buffers.iter().map(empty).collect()
}

/// Creates one communicator for each of `gpus`.
fn init_ranks(nccl: &Nccl, gpus: &[usize]) -> Result<Vec<NcclRank>, DeviceError> {
    let indices: Vec<c_int> = gpus.iter().map(|&index| index as c_int).collect();
    let mut communicators = vec![std::ptr::null_mut(); gpus.len()];
    // SAFETY: both arrays have one entry for each GPU.
    check(unsafe {
        (nccl.comm_init_all)(
            communicators.as_mut_ptr(),
            gpus.len() as c_int,
            indices.as_ptr(),
        )
    })?;
    let mut ranks = Vec::new();
    for (&index, communicator) in gpus.iter().zip(communicators) {
        ranks.push(NcclRank {
            communicator,
            stream: SideStream::new(index).map_err(driver_failure)?,
        });
    }
    Ok(ranks)
}

/// Sums each tensor over all `gpus`, and returns the sums on the first GPU. `by_gpu[g][t]` is
/// tensor `t` on `gpus[g]`.
///
/// NCCL must be [installed](is_installed). The sums are complete when this returns.
pub fn sum(gpus: &[usize], by_gpu: &[Vec<Tensor<1>>]) -> Result<Vec<Tensor<1>>, DeviceError> {
    let nccl = library().expect("the caller has found NCCL");
    let parts: Vec<Vec<GpuBuffer>> = by_gpu
        .iter()
        .map(|tensors| tensors.iter().map(GpuBuffer::from_tensor).collect())
        .collect();
    let sums = empty_like(&parts[0]);

    // Every address is taken before any GPU starts, or the other GPUs would wait for ever for a GPU
    // whose work has failed.
    let sources = parts
        .iter()
        .map(|buffers| pointers(buffers))
        .collect::<Result<Vec<_>, _>>()?;
    let targets = pointers(&sums)?;

    let mut groups = GROUPS.lock().expect("nothing panics under this lock");
    let ranks = match groups.entry(gpus.to_vec()) {
        Entry::Occupied(known) => known.into_mut(),
        Entry::Vacant(slot) => slot.insert(init_ranks(nccl, gpus)?),
    };
    for rank in ranks.iter() {
        rank.stream.wait_for_cubecl().map_err(driver_failure)?;
    }
    for (tensor, sum) in sums.iter().enumerate() {
        assert!(
            parts
                .iter()
                .all(|buffers| buffers[tensor].num_elements() == sum.num_elements()),
            "the parts have one size"
        );
        // SAFETY: a thread that drives several GPUs must group their calls, and this group is ended
        // below.
        check(unsafe { (nccl.group_start)() })?;
        let queued = ranks.iter().zip(&sources).enumerate().try_for_each(
            |(rank_index, (rank, rank_sources))| {
                // Only the root has a target. NCCL takes a null pointer from the others.
                let target = if rank_index == ROOT as usize {
                    targets[tensor].address
                } else {
                    0
                };
                // SAFETY: both buffers hold that many floats, and stay bound until the streams have
                // finished.
                check(unsafe {
                    (nccl.reduce)(
                        rank_sources[tensor].address as *const c_void,
                        target as *mut c_void,
                        sum.num_elements(),
                        ncclDataType_t::ncclFloat32,
                        ncclRedOp_t::ncclSum,
                        ROOT,
                        rank.communicator,
                        rank.stream.raw(),
                    )
                })
            },
        );
        // SAFETY: this thread has started a group.
        let ended = check(unsafe { (nccl.group_end)() });
        queued.and(ended)?;
    }
    // The caller reads the gradients' norm next, so waiting on the host costs nothing.
    for rank in ranks.iter() {
        rank.stream.synchronize().map_err(driver_failure)?;
    }
    Ok(sums.iter().map(GpuBuffer::to_tensor).collect())
}

/// Returns the id by which the processes of a new group find each other. NCCL must be
/// [installed](is_installed).
pub fn new_group_id() -> Result<Vec<u8>, DeviceError> {
    let nccl = library().expect("the caller has found NCCL");
    let mut id = ncclUniqueId { internal: [0; 128] };
    // SAFETY: the pointer is to an id.
    check(unsafe { (nccl.get_unique_id)(&mut id) })?;
    Ok(id.internal.map(|byte| byte.to_ne_bytes()[0]).to_vec())
}

impl NcclRank {
    /// Joins a group of `count` processes with the GPU of this index, and waits for the others.
    pub fn join(
        index: usize,
        group_id: &[u8],
        rank: usize,
        count: usize,
    ) -> Result<Self, DeviceError> {
        let nccl = library().expect("the caller has found NCCL");
        let id = ncclUniqueId {
            internal: std::array::from_fn(|at| c_char::from_ne_bytes([group_id[at]])),
        };
        // NCCL takes the GPU from the thread's context, which the new stream makes current.
        let stream = SideStream::new(index).map_err(driver_failure)?;
        let mut communicator = std::ptr::null_mut();
        // SAFETY: the pointer is to a communicator.
        check(unsafe {
            (nccl.comm_init_rank)(&mut communicator, count as c_int, id, rank as c_int)
        })?;
        Ok(Self {
            communicator,
            stream,
        })
    }

    /// Sums each tensor over the group's processes. The tensors must be on this rank's GPU. The
    /// sums are complete when this returns.
    pub fn all_reduce(&self, tensors: &[Tensor<1>]) -> Result<Vec<Tensor<1>>, DeviceError> {
        let nccl = library().expect("this rank has joined through NCCL");
        let parts: Vec<GpuBuffer> = tensors.iter().map(GpuBuffer::from_tensor).collect();
        let sums = empty_like(&parts);
        let sources = pointers(&parts)?;
        let targets = pointers(&sums)?;
        let context = self.stream.context();
        context.bind_to_thread().map_err(driver_failure)?;
        self.stream.wait_for_cubecl().map_err(driver_failure)?;

        for first in (0..sums.len()).step_by(MAX_GROUPED_CALLS) {
            let mut group = first..sums.len().min(first + MAX_GROUPED_CALLS);
            // SAFETY: the group is ended below.
            check(unsafe { (nccl.group_start)() })?;
            let queued = group.try_for_each(|tensor| {
                // SAFETY: both buffers hold that many floats, and stay bound until the stream has
                // finished.
                check(unsafe {
                    (nccl.all_reduce)(
                        sources[tensor].address as *const c_void,
                        targets[tensor].address as *mut c_void,
                        sums[tensor].num_elements(),
                        ncclDataType_t::ncclFloat32,
                        ncclRedOp_t::ncclSum,
                        self.communicator,
                        self.stream.raw(),
                    )
                })
            });
            // SAFETY: this thread has started a group.
            let ended = check(unsafe { (nccl.group_end)() });
            queued.and(ended)?;
        }
        self.stream.synchronize().map_err(driver_failure)?;
        Ok(sums.iter().map(GpuBuffer::to_tensor).collect())
    }
}
