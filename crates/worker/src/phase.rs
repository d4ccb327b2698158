//! The phase of a step that a worker on a GPU is in, and the most memory that each phase took.

use std::rc::Rc;

use ferl_kernels::cuda::Gpu;
use ferl_protocol::{Parking, PeakMemory, PhaseBytes, Role};

use crate::offload::Offloaded;

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Loading,
    Sampling,
    Scoring(Role),
    Updating(Role),
}

impl Phase {
    /// Which tensors of the model `role` leave the GPU when `next` follows this phase: those with
    /// the returned parking or a later one.
    fn parks(self, next: Self, role: Role) -> Option<Parking> {
        match (self, next) {
            // A replica that was given no prompt goes from one step's update to the next's scoring.
            (_, Self::Sampling) | (Self::Updating(_), Self::Scoring(_)) => {
                Some(Parking::WhileSampling)
            }
            (_, Self::Scoring(used) | Self::Updating(used)) if used == role => None,
            _ => Some(Parking::WhenIdle),
        }
    }

    fn of(self, bytes: &mut PhaseBytes) -> Option<&mut u64> {
        match self {
            Self::Loading => None,
            Self::Sampling => Some(&mut bytes.sampling),
            Self::Scoring(_) => Some(&mut bytes.scoring),
            Self::Updating(_) => Some(&mut bytes.updating),
        }
    }
}

pub struct Phases {
    gpu: Rc<Gpu>,
    current: Phase,
    peaks: PeakMemory,
}

impl Phases {
    pub fn new(gpu: Rc<Gpu>, planned: PhaseBytes) -> Self {
        Self { gpu, current: Phase::Loading, peaks: PeakMemory { planned, ..Default::default() } }
    }

    /// Parks what `next` does not use of the `models`, unless that is the phase already.
    pub fn enter<'a>(
        &mut self,
        next: Phase,
        models: impl Iterator<Item = (Role, &'a mut Offloaded)>,
    ) {
        let current = self.current;
        // A loss that couples a mini-batch's rows scores them before each update.
        let is_between_updates =
            matches!((current, next), (Phase::Updating(a), Phase::Scoring(b)) if a == b);
        if next == current || is_between_updates {
            return;
        }
        let gpu = self.gpu.clone();
        self.unmeasured(|| {
            for (role, offloaded) in models {
                current.parks(next, role).into_iter().for_each(|least| offloaded.park(least));
            }
            // Cached blocks that were sized for one phase's tensors would fragment the next phase's
            // memory.
            gpu.empty_cache();
        });
        self.current = next;
    }

    /// Leaves the memory that `work` takes or frees out of every phase's peak.
    pub fn unmeasured<T>(&mut self, work: impl FnOnce() -> T) -> T {
        self.record();
        let result = work();
        self.gpu.take_peak_memory();
        result
    }

    /// Each phase's peak memory since the last call.
    pub fn take_peaks(&mut self) -> PeakMemory {
        self.record();
        let fresh = PeakMemory { planned: self.peaks.planned, ..Default::default() };
        std::mem::replace(&mut self.peaks, fresh)
    }

    fn record(&mut self) {
        let (new, peaks) = (self.gpu.take_peak_memory(), &mut self.peaks);
        for (peaks, bytes) in
            [(&mut peaks.allocated, new.allocated), (&mut peaks.reserved, new.reserved)]
        {
            if let Some(peak) = self.current.of(peaks) {
                *peak = bytes.max(*peak);
            }
        }
    }
}
