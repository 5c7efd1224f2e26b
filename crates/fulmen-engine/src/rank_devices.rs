//! Gives each rank of a job GPUs of its own. A *rank* is one of the job's processes.

use std::collections::BTreeMap;

use fulmen_kernels::DeviceName;
use fulmen_ranks::Ranks;

use crate::devices::Devices;
use crate::error::{DeviceListError, EngineError};

impl Devices {
    /// Like [`open`](Self::open), for one of the `ranks`. The GPUs in `names` are counted from the
    /// first that no earlier rank on this machine has taken. Fails on all ranks unless they have
    /// the same kinds of devices, and no GPU is shared.
    pub fn open_for_rank(
        names: &[DeviceName],
        memory_limit: Option<u64>,
        must_spread: bool,
        ranks: &Ranks,
    ) -> Result<Self, EngineError> {
        if ranks.is_single() {
            return Self::open(names, memory_limit, must_spread);
        }
        let may_use_gpus = names.is_empty() || names.iter().any(|name| name.cuda_index().is_some());
        let gpu_count = if may_use_gpus {
            DeviceName::cuda_count()
        } else {
            0
        };
        let names = names_for_rank(names, ranks.local_rank(), gpu_count);
        let devices = Self::open(&names, memory_limit, must_spread)?;

        // A rank that has fallen back to its CPU would hold up all the others.
        let kinds: Vec<&str> = devices.names.iter().map(|name| name.kind()).collect();
        ranks.check_same([("devices".into(), kinds.join(","))].into())?;
        devices.check_gpus_are_own(ranks)?;
        Ok(devices)
    }

    fn check_gpus_are_own(&self, ranks: &Ranks) -> Result<(), EngineError> {
        let uuids: Vec<[u8; 16]> = self.names.iter().filter_map(|name| name.uuid()).collect();
        let mut owners = BTreeMap::new();
        for (member, uuids) in ranks.members().iter().zip(ranks.all_gather(uuids)?) {
            for uuid in uuids {
                if let Some(first) = owners.insert(uuid, member) {
                    let error = DeviceListError::GpuOfTwoRanks {
                        first: Box::new(first.clone()),
                        second: Box::new(member.clone()),
                    };
                    return Err(error.into());
                }
            }
        }
        Ok(())
    }
}

/// The devices of the rank that comes after `local_rank` others on its machine, and sees
/// `gpu_count` GPUs.
fn names_for_rank(names: &[DeviceName], local_rank: usize, gpu_count: usize) -> Vec<DeviceName> {
    if gpu_count == 0 {
        return names.to_vec();
    }
    let names = match names {
        [] => &[DeviceName::Cuda(0)],
        named => named,
    };
    // Slurm can show each rank only its own GPUs. The count then wraps round to the first.
    let first_index = local_rank * names.len() % gpu_count;
    let shifted = names.iter().map(|&name| match name.cuda_index() {
        Some(index) => name.with_cuda_index(first_index + index),
        None => name,
    });
    shifted.collect()
}

#[cfg(test)]
mod tests {
    use DeviceName::{Cpu, Cuda, CudaExact};

    use super::*;

    #[test]
    fn ranks_that_see_all_gpus_take_them_in_turn() {
        assert_eq!(names_for_rank(&[], 3, 8), [Cuda(3)]);
        assert_eq!(names_for_rank(&[CudaExact(0)], 3, 8), [CudaExact(3)]);
        assert_eq!(
            names_for_rank(&[Cuda(0), Cuda(1)], 3, 8),
            [Cuda(6), Cuda(7)]
        );
    }

    #[test]
    fn a_rank_that_sees_only_its_own_gpus_takes_those() {
        assert_eq!(names_for_rank(&[], 3, 1), [Cuda(0)]);
        assert_eq!(
            names_for_rank(&[Cuda(0), Cuda(1)], 3, 2),
            [Cuda(0), Cuda(1)]
        );
    }

    #[test]
    fn the_cpu_stays_the_cpu() {
        assert_eq!(names_for_rank(&[Cpu], 1, 8), [Cpu]);
        assert_eq!(names_for_rank(&[], 1, 0), []);
    }
}
