//! A GPU as one thread uses it.

use std::cell::{Ref, RefCell};
use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::ptr::null_mut;
use std::rc::Rc;
use std::sync::OnceLock;

use ferl_base::{Error, Result};
use tch::Device;

use super::driver::{Driver, Handle, fail};
use super::kernel::{Kernel, Variant};
use crate::flops;

/// The flag of a stream that does not wait for the default stream, on which torch computes.
const NON_BLOCKING: u32 = 1;

/// The parts of torch, NVRTC and the driver that tch lacks, for one GPU and the calling thread.
pub trait Torch {
    fn properties(&self) -> Result<Properties>;
    fn driver(&self) -> Result<Driver>;
    /// Compiles and loads `source` if it is new, and gives the `CUfunction` of one of its kernels.
    fn function(&self, source: &str, name: &str) -> Result<usize>;
    /// Runs `work` once as usual, and once more to capture it as a CUDA graph. Returns what replays
    /// the graph.
    fn capture(&self, work: &mut dyn FnMut()) -> Result<Box<dyn Fn() -> Result<()>>>;
    /// The bytes that new tensors could take, those that torch has cached included.
    fn free_memory(&self) -> Result<u64>;
    /// The peak memory since the last call.
    fn take_peak_memory(&self) -> Result<PeakMemory>;
    /// Gives what torch has cached back to the driver.
    fn empty_cache(&self) -> Result<()>;
    fn warn(&self, text: &str);
}

pub struct Properties {
    /// The model of GPU and the versions of its software: all that a self-check's verdict depends
    /// on.
    pub identity: String,
    pub multiprocessors: usize,
    /// The GPU's memory, in bytes.
    pub total_memory: u64,
    /// The folder in which the self-check's verdicts are cached.
    pub cache_folder: PathBuf,
}

/// The most bytes that torch held at once.
#[derive(Debug, Clone, Copy, Default)]
pub struct PeakMemory {
    /// The bytes in tensors.
    pub allocated: u64,
    /// The bytes taken from the driver: tensors, the gaps between them, and what torch has cached.
    pub reserved: u64,
}

/// Opens a device, or returns `None` if it is no GPU.
type Opener = fn(Device) -> Result<Option<Box<dyn Torch>>>;

static OPENER: OnceLock<Opener> = OnceLock::new();

/// Registers how GPUs are opened. The program that loaded torch calls this, or else a GPU runs the
/// plain twins.
pub fn provide_torch(opener: Opener) {
    OPENER.get_or_init(|| opener);
}

pub struct Gpu {
    pub(crate) device: Device,
    pub(super) torch: Box<dyn Torch>,
    pub(super) driver: Driver,
    /// The stream for copies that overlap with kernels.
    pub(super) background_stream: Handle,
    pub properties: Properties,
    pub(crate) disabled: RefCell<BTreeSet<Kernel>>,
    pub(super) functions: RefCell<HashMap<(Variant, &'static str), Handle>>,
    /// Borrowed for as long as a capture runs, however it ends.
    capturing: RefCell<()>,
    /// Borrowed for as long as a decode pass is launched operator by operator.
    decoding: RefCell<()>,
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // SAFETY: the driver keeps the stream until its copies have ended.
        unsafe { (self.driver.destroy_stream)(self.background_stream) };
    }
}

thread_local! {
    static CURRENT: RefCell<Option<Rc<Gpu>>> = const { RefCell::new(None) };
}

/// While it lives, this thread's kernels use the GPU's fast versions.
#[must_use]
pub struct Entered(Option<Rc<Gpu>>);

impl Drop for Entered {
    fn drop(&mut self) {
        CURRENT.set(self.0.take());
    }
}

impl Gpu {
    pub fn open(device: Device) -> Result<Option<Rc<Self>>> {
        let torch = OPENER.get().map_or(Ok(None), |open| open(device))?;
        torch.map(|torch| Self::new(device, torch)).transpose()
    }

    pub fn new(device: Device, torch: Box<dyn Torch>) -> Result<Rc<Self>> {
        let (properties, driver) = (torch.properties()?, torch.driver()?);
        let (disabled, functions, capturing, decoding) = Default::default();
        let mut background_stream = null_mut();
        // SAFETY: the driver writes one handle.
        let status = unsafe { (driver.create_stream)(&mut background_stream, NON_BLOCKING) };
        if status != 0 {
            return Err(Error::internal("GPU", format!("no stream was made: CUDA error {status}")));
        }
        Ok(Rc::new(Self {
            device,
            torch,
            driver,
            background_stream,
            properties,
            disabled,
            functions,
            capturing,
            decoding,
        }))
    }

    /// torch's current stream.
    pub(super) fn compute_stream(&self) -> Handle {
        let index = if let Device::Cuda(index) = self.device { index as i32 } else { 0 };
        let mut stream = null_mut();
        // SAFETY: torch writes one handle.
        if unsafe { (self.driver.current_stream)(index, &mut stream) } != 0 {
            fail("torch has no current stream".into());
        }
        stream
    }

    pub fn enter(self: &Rc<Self>) -> Entered {
        Entered(CURRENT.replace(Some(self.clone())))
    }

    /// The GPU that this thread has entered, if it is `device`.
    pub fn current(device: Device) -> Option<Rc<Self>> {
        CURRENT.with_borrow(|gpu| gpu.clone().filter(|gpu| gpu.device == device))
    }

    pub(crate) fn trusting(kernel: Kernel, device: Device) -> Option<Rc<Self>> {
        Self::current(device).filter(|gpu| gpu.trusts(kernel))
    }

    pub fn trusts(&self, kernel: Kernel) -> bool {
        !self.disabled.borrow().contains(&kernel)
    }

    pub fn free_memory(&self) -> u64 {
        or_unwind(self.torch.free_memory())
    }

    pub fn take_peak_memory(&self) -> PeakMemory {
        or_unwind(self.torch.take_peak_memory())
    }

    /// Frees torch's cached blocks. Otherwise a small tensor that torch places in a large one keeps
    /// all of it allocated.
    pub fn empty_cache(&self) {
        or_unwind(self.torch.empty_cache());
    }

    pub fn warn(&self, text: &str) {
        self.torch.warn(text);
    }

    /// Runs `work`, and captures it as a CUDA graph. It must neither read a tensor nor make one
    /// from host values, and every tensor that it uses must outlive the graph.
    pub fn capture(&self, mut work: impl FnMut()) -> Graph {
        let (_capturing, mut operations) = (self.capturing.borrow_mut(), 0);
        let replay = or_unwind(self.torch.capture(&mut || {
            let before = flops::operations();
            work();
            operations = flops::operations().wrapping_sub(before);
        }));
        Graph { replay, operations }
    }

    /// Whether this is within [`Self::capture`], where nothing may wait for the device.
    pub(crate) fn is_capturing(&self) -> bool {
        self.capturing.try_borrow().is_err()
    }

    /// Until the guard is dropped, operations avoid waiting for the device, so that the host can
    /// prepare the next pass meanwhile.
    pub fn begin_decoding(&self) -> Ref<'_, ()> {
        self.decoding.borrow()
    }

    pub(crate) fn is_decoding(&self) -> bool {
        self.decoding.try_borrow_mut().is_err()
    }
}

/// A CUDA graph: captured work that the GPU repeats on the same addresses for the cost of one
/// launch.
pub struct Graph {
    replay: Box<dyn Fn() -> Result<()>>,
    operations: u64,
}

impl Graph {
    pub fn replay(&self) {
        let _span = flops::matmul_span("graph replay", self.operations as usize / 2);
        or_unwind((self.replay)());
    }
}

pub(super) fn or_unwind<T>(result: Result<T>) -> T {
    result.unwrap_or_else(|error| fail(error.problems()[0].cause.clone()))
}
