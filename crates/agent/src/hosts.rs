//! The set of host processes, and which of them an episode goes to.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::JoinHandle;

use ferl_base::{Error, Result};
use ferl_reward::Launcher;
use serde_json::{Map, Value};

use crate::process::Process;
use crate::protocol::{Catalogue, Idempotent, Request, Setup, Work};
use crate::remote::Remote;

/// A limit of over a year is as good as none, and fits in JSON and in a clock.
const LONGEST_LIMIT_S: f64 = 365.0 * 86_400.0;

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub processes: usize,
    /// For a tool call, an interaction's turn, a reset or a step.
    pub call_timeout_s: f64,
    /// For a whole custom loop or function.
    pub episode_timeout_s: f64,
}

/// Processes are started on demand and replaced when they hang or die. None outlives the driver.
pub struct Hosts {
    pool: Arc<Pool>,
    catalogue: Catalogue,
}

impl Hosts {
    /// Loads every plug-in in a first process, and reports all their problems together.
    pub fn start(launcher: &Launcher, setup: Setup, limits: Limits) -> Result<Self> {
        let set_up = serde_json::to_string(&Request::SetUp(&setup)).map_err(|error| {
            Error::new("rollout.multi_turn", error.to_string(), "rename that file or folder")
        })?;
        let places = limits.processes.max(1);
        let mut pool = Pool {
            launcher: launcher.clone(),
            set_up,
            limits,
            idempotent: Idempotent::default(),
            shared: Mutex::new(vec![None; places]),
            quarantines: (0..places).map(|_| Default::default()).collect(),
            next_id: AtomicU64::new(0),
            supervisors: Mutex::default(),
        };
        let (first, loaded) = pool.launch()?;
        let catalogue =
            loaded.recv().map_err(|error| Error::internal("a tool process", error))??;
        pool.idempotent = catalogue.idempotent.clone();
        lock(&pool.shared)[0] = Some(first);
        Ok(Self { pool: Arc::new(pool), catalogue })
    }

    pub fn catalogue(&self) -> &Catalogue {
        &self.catalogue
    }

    /// `row` has the dataset's columns, and `raw_prompt`, `index`, `tools_kwargs` and
    /// `interaction_kwargs`. Nothing is sent before the first call.
    pub fn episode(&self, row: Map<String, Value>) -> Remote {
        Remote::new(self.pool.clone(), row)
    }
}

/// A place for a process, which is empty until one is needed.
type Place = Option<Arc<Process>>;

pub struct Pool {
    launcher: Launcher,
    set_up: String,
    limits: Limits,
    pub idempotent: Idempotent,
    shared: Mutex<Vec<Place>>,
    /// Processes that run one call at a time, to show whether it is what brought another down.
    quarantines: Vec<tokio::sync::Mutex<Place>>,
    next_id: AtomicU64,
    supervisors: Mutex<Vec<JoinHandle<()>>>,
}

impl Pool {
    /// A number for an episode or a call.
    pub fn next_id(&self) -> u64 {
        self.next_id.fetch_add(1, Ordering::Relaxed)
    }

    pub fn limit_s(&self, work: &Work) -> f64 {
        let Limits { call_timeout_s, episode_timeout_s, .. } = self.limits;
        let limit_s = if work.is_whole_episode() { episode_timeout_s } else { call_timeout_s };
        limit_s.clamp(0.0, LONGEST_LIMIT_S)
    }

    /// The process with the fewest episodes. Another is started only if none is idle.
    pub fn least_busy(&self) -> Result<Arc<Process>> {
        let mut places = lock(&self.shared);
        // Each episode in a process holds one reference to it, as its place does.
        let place = places.iter_mut().min_by_key(|place| match place {
            Some(process) if process.is_open() => (Arc::strong_count(process) - 1, false),
            _ => (0, true),
        });
        self.fill(place.expect("there is at least one place"))
    }

    /// A process for the caller alone, for as long as it keeps the guard.
    pub async fn quarantine(&self) -> Result<(Arc<Process>, tokio::sync::MutexGuard<'_, Place>)> {
        let turn = self.next_id() as usize % self.quarantines.len();
        let mut place = self.quarantines[turn].lock().await;
        Ok((self.fill(&mut place)?, place))
    }

    fn fill(&self, place: &mut Place) -> Result<Arc<Process>> {
        match place {
            Some(process) if process.is_open() => Ok(process.clone()),
            _ => Ok(place.insert(self.launch()?.0).clone()),
        }
    }

    fn launch(&self) -> Result<(Arc<Process>, mpsc::Receiver<Result<Catalogue>>)> {
        let (report, loaded) = mpsc::channel();
        let (process, supervisor) = Process::start(&self.launcher, &self.set_up, report)?;
        let mut supervisors = lock(&self.supervisors);
        supervisors.retain(|supervisor| !supervisor.is_finished());
        supervisors.push(supervisor);
        Ok((Arc::new(process), loaded))
    }
}

impl Drop for Pool {
    /// Waits for the processes to close their environments and exit, or to be killed.
    fn drop(&mut self) {
        lock(&self.shared).clear();
        self.quarantines.clear();
        for supervisor in lock(&self.supervisors).drain(..) {
            let _ = supervisor.join();
        }
    }
}

/// A panic elsewhere cannot leave these values half changed.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
