//! Copies between a GPU and pinned host memory, for which neither side has to wait.

use std::cell::RefCell;
use std::ptr::{null, null_mut};
use std::rc::Rc;

use ferl_base::Bytes;
use tch::kind::Element;
use tch::{Kind, Tensor};

use super::Gpu;
use super::driver::{Driver, Handle, fail};

const EVENT_WITHOUT_TIMING: u32 = 2;

/// The stream on which a copy runs. On either, it starts after the work that is queued so far.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lane {
    /// torch's current stream: later kernels start when the copy has ended.
    Compute,
    /// A stream of its own: later kernels run beside the copy.
    Background,
}

/// A CUDA event: a point in a stream.
struct Event {
    driver: Driver,
    handle: Handle,
}

impl Event {
    fn after_work_on(stream: Handle, driver: Driver) -> Self {
        let mut handle = null_mut();
        // SAFETY: the driver writes one handle.
        let status = unsafe { (driver.create_event)(&mut handle, EVENT_WITHOUT_TIMING) };
        driver.check(status, "an event");
        let event = Self { driver, handle };
        // SAFETY: both handles are alive.
        driver.check(unsafe { (driver.record_event)(handle, stream) }, "an event");
        event
    }

    /// Blocks the host, and returns the driver's status.
    fn wait(&self) -> i32 {
        let _span = crate::flops::kernel_span("cuEventSynchronize");
        // SAFETY: the event is alive.
        unsafe { (self.driver.wait)(self.handle) }
    }

    /// Holds back later work on `stream`, and returns the driver's status.
    fn precede(&self, stream: Handle) -> i32 {
        // SAFETY: both handles are alive.
        unsafe { (self.driver.queue_wait)(stream, self.handle, 0) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the driver keeps what waits for the event need, until they have ended.
        unsafe { (self.driver.destroy_event)(self.handle) };
    }
}

/// A vector in page-locked host memory. torch's own would be rounded up to a power of two.
///
/// Every use waits for the last copy that read or wrote it, so the host cannot race with the GPU.
pub struct Pinned {
    values: Tensor,
    last_copy: RefCell<Option<Rc<Event>>>,
}

impl Pinned {
    /// The values, as a tensor on the CPU. A view of it must not be used after the next copy starts.
    pub fn tensor(&self) -> &Tensor {
        if let Some(event) = self.last_copy.take() {
            event.driver.check(event.wait(), "the GPU's work");
        }
        &self.values
    }

    pub fn as_slice<T: Element>(&mut self) -> &mut [T] {
        let values = self.tensor();
        assert_eq!(values.kind(), T::KIND);
        // SAFETY: the vector is aligned and its elements are plain numbers. No copy is under way,
        // and none can start during the borrow.
        unsafe { std::slice::from_raw_parts_mut(values.data_ptr().cast(), values.numel()) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // An error of the GPU is sticky, so its next use reports it.
        self.last_copy.take().map(|event| event.wait());
    }
}

/// A copy that has started. Dropping it is [`Self::before_compute`].
pub struct Transfer {
    end: Rc<Event>,
    /// The compute stream, if the copy runs on the background stream. torch hands freed memory to
    /// later work on the compute stream at once, so that work must wait before the tensor may be
    /// dropped.
    overtaking: Option<Handle>,
    _on_device: Tensor,
}

impl Transfer {
    /// Blocks the host until this copy has ended. Work that was queued after it may still run.
    pub fn wait(self) {
        self.end.driver.check(self.end.wait(), "the GPU's work");
    }

    /// Holds back the kernels that are launched from now on until the copy has ended. The host goes on.
    pub fn before_compute(self) {}
}

impl Drop for Transfer {
    fn drop(&mut self) {
        // An error of the GPU is sticky, so its next use reports it.
        self.overtaking.map(|compute| self.end.precede(compute));
    }
}

impl Gpu {
    /// A pinned vector of `len` uninitialised values. Pinning is slow, so keep the vector for later
    /// copies.
    pub fn pinned(&self, len: usize, kind: Kind) -> Pinned {
        let (bytes, mut address) = (len.max(1) * kind.elt_size_in_bytes(), null_mut());
        // SAFETY: the driver writes one address.
        let status = unsafe { (self.driver.allocate_pinned)(&mut address, bytes, 0) };
        if status != 0 {
            fail(format!("the host could not pin {}: CUDA error {status}", Bytes(bytes as u64)));
        }
        // SAFETY: these bytes are new, and `free_pinned` is how they are given back.
        let bytes = unsafe { owning_tensor(address, bytes, self.driver.free_pinned) };
        Pinned { values: bytes.view_dtype(kind).narrow(0, 0, len as i64), last_copy: None.into() }
    }

    /// Fills the contiguous tensor `to` from the start of `from`.
    pub fn upload(&self, to: &Tensor, from: &Pinned, lane: Lane) -> Transfer {
        // SAFETY: both sides have that many bytes, and outlive the copy.
        self.copy(to, from, lane, |device, host, bytes, stream| unsafe {
            (self.driver.upload)(device, host, bytes, stream)
        })
    }

    /// Fills the start of `to` from the contiguous tensor `from`.
    pub fn download(&self, to: &Pinned, from: &Tensor, lane: Lane) -> Transfer {
        // SAFETY: both sides have that many bytes, and outlive the copy.
        self.copy(from, to, lane, |device, host, bytes, stream| unsafe {
            (self.driver.download)(host, device, bytes, stream)
        })
    }

    fn copy(
        &self,
        device: &Tensor,
        host: &Pinned,
        lane: Lane,
        start: impl FnOnce(u64, Handle, usize, Handle) -> i32,
    ) -> Transfer {
        assert!(device.device() == self.device && device.is_contiguous());
        assert!(device.kind() == host.values.kind() && device.numel() <= host.values.numel());
        let check = |status| self.driver.check(status, "a copy between the host and the GPU");
        let compute = self.compute_stream();
        let stream = if lane == Lane::Compute { compute } else { self.background_stream };
        if lane == Lane::Background {
            check(Event::after_work_on(compute, self.driver).precede(stream));
        }
        host.last_copy.borrow().iter().for_each(|event| check(event.precede(stream)));
        let bytes = device.numel() * device.kind().elt_size_in_bytes();
        if bytes > 0 {
            check(start(device.data_ptr() as u64, host.values.data_ptr(), bytes, stream));
        }
        let end = Rc::new(Event::after_work_on(stream, self.driver));
        host.last_copy.replace(Some(end.clone()));
        let overtaking = (lane == Lane::Background).then_some(compute);
        Transfer { end, overtaking, _on_device: device.shallow_clone() }
    }
}

type Free = unsafe extern "C" fn(Handle) -> i32;

unsafe extern "C" {
    fn torch_from_blob(
        data: Handle,
        axes: i64,
        sizes: *const i64,
        strides: *const i64,
        offset: i64,
        dtype: i32,
        device_type: i32,
        device_index: i32,
        result: *mut Handle,
        layout: i32,
        metadata: *const u8,
        metadata_bytes: i64,
        deleter: unsafe extern "C" fn(Handle, Free),
        deleter_context: Free,
    ) -> i32;
}

/// A vector of bytes on the CPU, whose last view calls `free`.
///
/// # Safety
///
/// `address` has `bytes` bytes that nothing else uses or frees.
unsafe fn owning_tensor(address: Handle, bytes: usize, free: Free) -> Tensor {
    unsafe extern "C" fn delete(address: Handle, free: Free) {
        // SAFETY: torch calls this once, with the address that it was given.
        unsafe { free(address) };
    }
    // In torch's numbering, uint8, the CPU and the strided layout are all 0.
    let (size, mut tensor) = (bytes as i64, null_mut());
    // SAFETY: after a success, `tensor` owns an `at::Tensor`, which is what tch wraps.
    unsafe {
        let status = torch_from_blob(
            address,
            1,
            &size,
            &1,
            0,
            0,
            0,
            -1,
            &mut tensor,
            0,
            null(),
            0,
            delete,
            free,
        );
        assert_eq!(status, 0, "torch did not take the pinned memory");
        Tensor::from_ptr(tensor.cast())
    }
}
