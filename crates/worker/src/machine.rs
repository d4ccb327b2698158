//! What this machine has: devices, cores, memory and disk.

use std::ffi::CString;
use std::fs;
use std::mem::MaybeUninit;
use std::path::Path;

use ferl_base::Result;
use ferl_kernels::cuda::Gpu;
use ferl_protocol::{Device, Precision};
use tch::Kind;

pub fn cuda_devices() -> usize {
    tch::Cuda::device_count().max(0) as usize
}

/// The name and the bytes of the GPU that this process emulates for a worker on the CPU, if any.
pub fn emulated_gpu() -> Result<Option<(String, u64)>> {
    let gpu = Gpu::open(tch::Device::Cpu)?;
    Ok(gpu.map(|gpu| (gpu.properties.identity.clone(), gpu.properties.total_memory)))
}

/// The cores that affinity and cgroup limits leave to this process.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// torch's choice (physical cores, or `OMP_NUM_THREADS`), within [`cores`].
pub fn default_threads() -> usize {
    // An earlier run in this process may have changed torch's setting since.
    static TORCH_THREADS: std::sync::LazyLock<usize> =
        std::sync::LazyLock::new(|| tch::get_num_threads().max(1) as usize);
    cores().min(*TORCH_THREADS)
}

pub fn instruction_set() -> &'static str {
    ferl_kernels::instruction_set()
}

pub fn has_bf16_instructions() -> bool {
    ferl_kernels::has_bf16_instructions()
}

/// A size in a file such as `/proc/meminfo`.
fn kilobytes(file: &str, field: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(field))?;
    Some(value.trim_end_matches("kB").trim().parse::<u64>().ok()? * 1024)
}

/// Installed memory, or the lowest limit of this process's cgroups.
pub fn total_memory() -> Option<u64> {
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limits = groups.lines().filter_map(|line| line.splitn(3, ':').nth(2)).flat_map(|group| {
        Path::new(group.trim_start_matches('/')).ancestors().flat_map(|group| {
            let root = Path::new("/sys/fs/cgroup");
            [
                root.join(group).join("memory.max"),
                root.join("memory").join(group).join("memory.limit_in_bytes"),
            ]
        })
    });
    let limits = limits.filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok());
    limits.chain(kilobytes("/proc/meminfo", "MemTotal:")).min()
}

pub fn available_memory() -> Option<u64> {
    kilobytes("/proc/meminfo", "MemAvailable:")
}

pub fn resident_memory() -> Option<u64> {
    kilobytes("/proc/self/status", "VmRSS:")
}

/// The most memory that this process has had resident.
pub fn peak_memory() -> Option<u64> {
    kilobytes("/proc/self/status", "VmHWM:")
}

/// The bytes that can still be written where `path` is, or would be made.
pub fn free_disk(path: &Path) -> Option<u64> {
    let existing = path.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
    let existing = CString::new(existing.as_os_str().as_encoded_bytes()).ok()?;
    let mut disk = MaybeUninit::uninit();
    // SAFETY: the path ends in a NUL, and a call that succeeds has filled in `disk`.
    let disk = unsafe {
        (libc::statvfs(existing.as_ptr(), disk.as_mut_ptr()) == 0).then(|| disk.assume_init())?
    };
    Some(disk.f_bavail.saturating_mul(disk.f_frsize))
}

pub(crate) fn device(device: Device) -> tch::Device {
    match device {
        Device::Cpu => tch::Device::Cpu,
        Device::Cuda(index) => tch::Device::Cuda(index),
    }
}

pub(crate) fn kind(precision: Precision) -> Kind {
    match precision {
        Precision::Float32 => Kind::Float,
        Precision::Bfloat16 => Kind::BFloat16,
    }
}

pub(crate) fn prepare_process(threads: usize) {
    default_threads();
    tch::set_num_threads(threads as i32);
    // By default glibc hands each freed tensor back to the kernel, and the next is paged in anew.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    for (parameter, value) in [
        (libc::M_MMAP_THRESHOLD, ferl_tensor::MAPPED_BYTES as i32),
        (libc::M_TRIM_THRESHOLD, i32::MAX),
    ] {
        // SAFETY: `mallopt` only sets a parameter of the allocator, under the allocator's lock.
        unsafe { libc::mallopt(parameter, value) };
    }
}

/// Hands back what the allocator has kept of freed tensors, which is slow to page in again.
pub(crate) fn return_freed_memory() {
    // SAFETY: `malloc_trim` only releases memory that is free, under the allocator's lock.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::malloc_trim(0)
    };
}
