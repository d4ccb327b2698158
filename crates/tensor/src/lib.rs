//! The one place where tensors are made, other than from tensors.
//!
//! tch makes a tensor on the CPU unless it is told otherwise, and no test without a GPU would
//! notice. Here the device is always named. `clippy.toml` forbids tch's own constructors.

use std::ops::Range;

use tch::kind::Element;
use tch::{Device, Kind, Tensor};

/// glibc reuses no freed block of this size or more, whatever it is told.
pub const MAPPED_BYTES: usize = 32 << 20;

enum Content<'a> {
    Unset,
    Zeros,
    Bytes(&'a [u8]),
}

#[expect(clippy::disallowed_methods)]
fn make(content: Content, size: &[i64], (kind, device): (Kind, Device)) -> Tensor {
    match content {
        Content::Unset => Tensor::empty(size, (kind, device)),
        Content::Zeros => Tensor::zeros(size, (kind, device)),
        // The copy does not wait for the GPU's queue. CUDA has read the source when it returns.
        Content::Bytes(bytes) => {
            Tensor::from_data_size(bytes, size, kind).to_device_(device, kind, true, false)
        }
    }
}

pub fn empty(size: impl AsRef<[i64]>, options: (Kind, Device)) -> Tensor {
    let tensor = make(Content::Unset, size.as_ref(), options);
    // The allocator maps such a tensor anew each time, as it does the KV pool in every step. In
    // huge pages that takes one fault in 512.
    if let Some(pages) = whole_pages(&tensor).filter(|pages| pages.len() >= MAPPED_BYTES) {
        advise(&tensor, &pages, libc::MADV_HUGEPAGE);
    }
    tensor
}

pub fn zeros(size: impl AsRef<[i64]>, options: (Kind, Device)) -> Tensor {
    make(Content::Zeros, size.as_ref(), options)
}

/// Zeros that the system pages in when they are first used, in huge pages if it can. Gradients and
/// moments then cost no time before the first update.
pub fn untouched_zeros(len: usize, options: (Kind, Device)) -> Tensor {
    let mut tensor = empty([len as i64], options);
    if let Some(pages) = whole_pages(&tensor) {
        advise(&tensor, &pages, libc::MADV_HUGEPAGE);
        // The allocator's memory is private and anonymous, so dropped pages come back as zeros.
        if advise(&tensor, &pages, libc::MADV_DONTNEED) {
            let size = options.0.elt_size_in_bytes();
            for ends in [0..pages.start / size, pages.end / size..len] {
                let _ = tensor.narrow(0, ends.start as i64, ends.len() as i64).zero_();
            }
            return tensor;
        }
    }
    tensor.zero_()
}

/// The bytes of a new tensor on the CPU that fill pages of their own.
fn whole_pages(tensor: &Tensor) -> Option<Range<usize>> {
    /// A multiple of every page size that Linux uses.
    const PAGE: usize = 1 << 16;
    let bytes = tensor.numel() * tensor.kind().elt_size_in_bytes();
    (bytes >= 2 * PAGE && tensor.device() == Device::Cpu).then(|| {
        let start = tensor.data_ptr().addr();
        let before = start.next_multiple_of(PAGE) - start;
        before..before + (bytes - before) / PAGE * PAGE
    })
}

fn advise(tensor: &Tensor, pages: &Range<usize>, advice: libc::c_int) -> bool {
    // SAFETY: these pages are the new tensor's alone, and its values are still unset.
    unsafe { libc::madvise(tensor.data_ptr().byte_add(pages.start), pages.len(), advice) == 0 }
}

/// A vector of the values that `bytes` hold.
pub fn from_bytes(bytes: &[u8], options: (Kind, Device)) -> Tensor {
    make(Content::Bytes(bytes), &[(bytes.len() / options.0.elt_size_in_bytes()) as i64], options)
}

pub fn vector<T: Element>(values: &[T], device: Device) -> Tensor {
    // SAFETY: tch's elements are plain numbers, with no padding.
    let bytes = unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) };
    from_bytes(bytes, (T::KIND, device))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn untouched_zeros_are_zero_in_memory_that_was_used_before() {
        for kind in [Kind::Float, Kind::BFloat16] {
            // The allocator hands out again what was just freed.
            for len in [0, 7, 70_001, 70_001, 70_001, 300_003, 300_003, 300_003] {
                let mut tensor = untouched_zeros(len, (kind, Device::Cpu));
                assert_eq!(tensor.count_nonzero(None).int64_value(&[]), 0);
                let _ = tensor.fill_(1.0);
            }
        }
    }
}
