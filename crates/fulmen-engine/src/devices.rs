//! The devices that a command may use, and a model's place on them.

use std::thread::ScopedJoinHandle;

use fulmen_kernels::{DeviceName, Ops};
use fulmen_models::{Assignment, Footprint};

use crate::{Decider, EngineError, MemoryPlan, Package, Work, log};

/// The least that counts as no limit, and that sums without overflow.
const UNLIMITED: u64 = 1 << 50;

/// Opened devices.
#[derive(Clone, Debug)]
pub struct Devices {
    names: Vec<DeviceName>,
    /// Each one's ops.
    pub all: Vec<Ops>,
    /// The memory that each has for a model. Only an NVIDIA GPU says, unless the user does.
    available: Vec<Option<u64>>,
    must_spread: bool,
    /// Why a build for CUDA is on the CPU.
    pub notice: Option<String>,
}

impl Devices {
    /// Without `names`, the best one present. No device counts as having more than `memory`.
    pub fn open(
        names: &[DeviceName],
        memory: Option<u64>,
        must_spread: bool,
    ) -> Result<Self, EngineError> {
        let (best, reason) = names.is_empty().then(DeviceName::best).unzip();
        let names = Vec::from_iter(names.iter().copied().chain(best));
        let is_repeated = |at: &usize| {
            names[..*at].iter().any(|name| {
                name.cuda_index()
                    .is_some_and(|gpu| names[*at].cuda_index() == Some(gpu))
            })
        };
        if let Some(at) = (0..names.len()).find(is_repeated) {
            return Err(EngineError::Placement(format!(
                "--device names {} twice; name each GPU once",
                names[at]
            )));
        }
        if must_spread && names.len() < 2 {
            return Err(EngineError::Placement(
                "--spread needs several devices, as in --device cuda:0,cuda:1".into(),
            ));
        }
        if memory.is_none()
            && names
                .windows(2)
                .any(|pair| pair[0].cuda_index().is_some() != pair[1].cuda_index().is_some())
        {
            return Err(EngineError::Placement("only NVIDIA's GPUs say how much memory they have; to mix them with other devices, pass --device-memory".into()));
        }
        Ok(Self {
            all: names
                .iter()
                .map(|name| name.open())
                .collect::<Result<_, _>>()?,
            available: names
                .iter()
                .map(|name| name.free_bytes().into_iter().chain(memory).min())
                .collect(),
            notice: reason
                .flatten()
                .map(|reason| format!("running on the CPU, as {reason}")),
            names,
            must_spread,
        })
    }

    /// Whether any says how much memory it has.
    fn are_limited(&self) -> bool {
        self.available.iter().any(Option::is_some)
    }

    /// The ops of each copy of the model, and the plan if memory is limited.
    fn arrange(
        &self,
        package: &Package,
        work: Work,
    ) -> Result<(Vec<Ops>, Option<MemoryPlan>), EngineError> {
        let available = Vec::from_iter(
            self.available
                .iter()
                .map(|bytes| bytes.unwrap_or(UNLIMITED)),
        );
        let footprint = package.footprint(&Assignment::new());
        let work = if self.all.iter().any(Ops::is_gpu) {
            work.within_gpu_limits(&footprint)?
        } else {
            work
        };
        let plan = MemoryPlan::new(&footprint, work, &available, self.must_spread)
            .map_err(EngineError::Placement)?;
        for (name, share) in self
            .names
            .iter()
            .zip(&plan.devices)
            .filter(|_| self.are_limited())
        {
            log(format_args!(
                "{name}: {} layers, {share}",
                share.layers.len()
            ));
        }
        let by_layer = plan
            .devices
            .iter()
            .zip(&self.all)
            .flat_map(|(share, ops)| share.layers.clone().map(|_| ops.clone()));
        let replicas = if plan.spread {
            vec![self.all[0].spread(by_layer)]
        } else {
            self.all.clone()
        };
        Ok((replicas, self.are_limited().then_some(plan)))
    }

    /// The ops of each copy of the model. It gets the context and passes that fit beside `cache_bytes` of caches and further adapters.
    pub fn place(&self, package: &mut Package, cache_bytes: u64) -> Result<Vec<Ops>, EngineError> {
        let (context, is_fixed) = (
            package.prompter.context(),
            package.profile.values.context > 0,
        );
        let (replicas, plan) = self.arrange(
            package,
            Work::Reading {
                context,
                is_fixed,
                cache_bytes,
            },
        )?;
        if let Some(MemoryPlan {
            context: Some(fitting),
            pass_tokens,
            ..
        }) = plan
        {
            if fitting < context {
                log(format_args!(
                    "notice: the device allows a context of {fitting} tokens, of the model's {context}"
                ));
            }
            package.limit(fitting, pass_tokens);
        }
        Ok(replicas)
    }

    /// The ops of each copy of a model that is to be trained.
    pub fn place_for(&self, package: &Package, work: Work) -> Result<Vec<Ops>, EngineError> {
        Ok(self.arrange(package, work)?.0)
    }

    /// Places a model and loads it.
    pub fn load(&self, mut package: Package) -> Result<Decider, EngineError> {
        let replicas = self.place(&mut package, 0)?;
        Ok(Decider::new(package, &replicas))
    }
}

impl Package {
    /// The memory that it takes as it would be loaded, after any further conversion.
    pub fn footprint(&self, assignment: &Assignment) -> Footprint {
        let tower_bytes = self
            .vision
            .iter()
            .filter(|tower| !tower.is_adapted)
            .map(|tower| tower.byte_len())
            .sum::<usize>();
        Footprint::new(
            self.checkpoint.config(),
            tower_bytes + self.adapter_bytes(),
            assignment,
            |spec| {
                let converted = self
                    .converted
                    .as_ref()
                    .and_then(|(_, matrices)| matrices.get(&spec.name));
                converted
                    .unwrap_or(self.checkpoint.tensor(&spec.name).1)
                    .byte_len()
            },
        )
    }

    /// What it takes beyond its base model: the side paths, and a tower that they change.
    pub fn adapter_bytes(&self) -> usize {
        let pairs = self
            .adapter
            .iter()
            .flat_map(|(adapter, _)| adapter.pairs.values());
        let tower = self
            .vision
            .iter()
            .filter(|tower| tower.is_adapted)
            .map(|tower| tower.byte_len());
        pairs
            .map(|pair| size_of::<f32>() * (pair.down.len() + pair.up.len()))
            .chain(tower)
            .sum()
    }

    pub(crate) fn limit(&mut self, context: usize, pass_tokens: usize) {
        self.prompter.limit_context(context);
        (self.most_context, self.pass_tokens) = (context, pass_tokens);
    }
}

/// Does the work of several devices at once, each on a thread of its own but the first. The results are in order.
pub fn side_by_side<J: Send, R: Send>(
    jobs: impl IntoIterator<Item = J>,
    work: impl Fn(J) -> R + Sync,
) -> Vec<R> {
    let (mut jobs, work) = (jobs.into_iter(), &work);
    std::thread::scope(|scope| {
        let (first, others) = (
            jobs.next(),
            Vec::from_iter(jobs.map(|job| scope.spawn(move || work(job)))),
        );
        let join = |other: ScopedJoinHandle<R>| {
            other
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        first
            .map(work)
            .into_iter()
            .chain(others.into_iter().map(join))
            .collect()
    })
}
