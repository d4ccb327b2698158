//! Bounds-checked views of memory, so that the kernels can be safe code.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};

use tch::{Device, Kind, Tensor};

use super::element::Element;

fn pointer<T: Element>(tensor: &Tensor) -> *mut T {
    assert!(
        tensor.device() == Device::Cpu && tensor.kind() == T::KIND,
        "not {:?} on the CPU",
        T::KIND
    );
    match tensor.numel() {
        0 => std::ptr::dangling_mut(),
        _ => tensor.data_ptr().cast(),
    }
}

pub(crate) fn values<T: Element>(tensor: &Tensor) -> &[T] {
    assert!(tensor.is_contiguous(), "the tensor is not contiguous");
    // SAFETY: a contiguous tensor owns `numel` values of its dtype for as long as it is borrowed.
    unsafe { std::slice::from_raw_parts(pointer(tensor), tensor.numel()) }
}

/// A kernel's output must not be another view of one of its inputs.
pub(crate) fn values_mut<T: Element>(tensor: &mut Tensor) -> &mut [T] {
    assert!(tensor.is_contiguous(), "the tensor is not contiguous");
    // SAFETY: as in `values`; tensors are not `Sync`, so no other thread reads this one.
    unsafe { std::slice::from_raw_parts_mut(pointer(tensor), tensor.numel()) }
}

/// A read-only matrix with any strides.
pub(crate) struct Mat<'a, T = f32> {
    // Invariant: every (row, col) within the shape is readable for 'a.
    pub(super) data: *const T,
    pub(super) rows: usize,
    pub(super) cols: usize,
    pub(super) row_stride: usize,
    pub(super) col_stride: usize,
    borrow: PhantomData<&'a T>,
}

impl<T> Clone for Mat<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Mat<'_, T> {}

// SAFETY: a `Mat` is a shared borrow of its values.
unsafe impl<T: Element> Send for Mat<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Element> Sync for Mat<'_, T> {}

impl<'a, T: Element> Mat<'a, T> {
    #[inline(always)]
    pub fn new(data: &'a [T], rows: usize, cols: usize) -> Self {
        assert!(rows * cols <= data.len());
        Self {
            data: data.as_ptr(),
            rows,
            cols,
            row_stride: cols,
            col_stride: 1,
            borrow: PhantomData,
        }
    }

    pub fn of(tensor: &'a Tensor) -> Self {
        let (rows, cols) = tensor.size2().expect("a matrix");
        let (row_stride, col_stride) = tensor.stride2().expect("a matrix");
        // torch leaves the stride of a dimension of one arbitrary.
        let col_stride = if cols == 1 { 1 } else { col_stride };
        Self {
            data: pointer(tensor),
            rows: rows as usize,
            cols: cols as usize,
            row_stride: row_stride as usize,
            col_stride: col_stride as usize,
            borrow: PhantomData,
        }
    }

    /// Each matrix of a tensor of rank 3.
    pub fn stacked_in(tensor: &'a Tensor) -> impl Iterator<Item = Self> {
        let (count, stride) = (tensor.size()[0] as usize, tensor.stride()[0] as usize);
        let first = tensor.get(0);
        let Mat { data, rows, cols, row_stride, col_stride, .. } = Mat::<T>::of(&first);
        (0..count).map(move |index| {
            let data = data.wrapping_add(index * stride);
            Self { data, rows, cols, row_stride, col_stride, borrow: PhantomData }
        })
    }

    /// The same view, if `T` is f32.
    #[inline(always)]
    pub fn as_f32(self) -> Option<Mat<'a>> {
        let Self { data, rows, cols, row_stride, col_stride, .. } = self;
        let (data, borrow) = (data.cast(), PhantomData);
        matches!(T::KIND, Kind::Float).then_some(Mat {
            data,
            rows,
            cols,
            row_stride,
            col_stride,
            borrow,
        })
    }

    /// The same memory as rows of [words](Element), if it is laid out as such.
    #[inline(always)]
    pub(super) fn words(self) -> Option<Mat<'a>> {
        let data = self.data.cast::<f32>();
        let is_whole = |len: usize| len.is_multiple_of(T::PER_WORD);
        (self.col_stride == 1
            && data.is_aligned()
            && is_whole(self.cols)
            && is_whole(self.row_stride))
        .then(|| Mat {
            data,
            rows: self.rows,
            cols: self.cols / T::PER_WORD,
            row_stride: self.row_stride / T::PER_WORD,
            col_stride: 1,
            borrow: PhantomData,
        })
    }

    #[inline(always)]
    pub(super) fn at(self, row: usize, col: usize) -> T {
        assert!(row < self.rows && col < self.cols);
        // SAFETY: the place is within the shape.
        unsafe { *self.data.add(row * self.row_stride + col * self.col_stride) }
    }
}

impl<'a, T> Mat<'a, T> {
    #[inline(always)]
    pub fn height(self) -> usize {
        self.rows
    }

    #[inline(always)]
    pub fn width(self) -> usize {
        self.cols
    }

    #[inline(always)]
    pub fn t(self) -> Self {
        Self {
            rows: self.cols,
            cols: self.rows,
            row_stride: self.col_stride,
            col_stride: self.row_stride,
            ..self
        }
    }

    #[inline(always)]
    pub fn rows(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.rows);
        let data = self.data.wrapping_add(range.start * self.row_stride);
        Self { data, rows: range.len(), ..self }
    }

    #[inline(always)]
    pub fn cols(self, range: Range<usize>) -> Self {
        self.t().rows(range).t()
    }

    #[inline(always)]
    pub fn row(self, row: usize) -> &'a [T] {
        assert!(row < self.rows && self.col_stride == 1);
        // SAFETY: the row is within the shape, and its values are adjacent.
        unsafe { std::slice::from_raw_parts(self.data.add(row * self.row_stride), self.cols) }
    }
}

/// A writable matrix whose rows are contiguous. It splits into parts that threads can share out.
pub(crate) struct MatMut<'a, T = f32>(Mat<'a, T>, PhantomData<&'a mut T>);

impl<'a, T: Element> MatMut<'a, T> {
    #[inline(always)]
    pub fn new(data: &'a mut [T], rows: usize, cols: usize) -> Self {
        let shape = Mat::new(data, rows, cols);
        let (row_stride, col_stride) = (shape.row_stride, shape.col_stride);
        let data = data.as_mut_ptr();
        Self(Mat { data, rows, cols, row_stride, col_stride, borrow: PhantomData }, PhantomData)
    }

    /// As with [`values_mut`], the tensor must not be another view of an input.
    pub fn of(tensor: &'a mut Tensor) -> Self {
        let view = Mat::of(tensor);
        assert!(view.col_stride == 1 && (view.rows <= 1 || view.row_stride >= view.cols));
        Self(view, PhantomData)
    }

    /// The same view, if `T` is f32.
    #[inline(always)]
    pub fn into_f32(self) -> Option<MatMut<'a>> {
        self.0.as_f32().map(|view| MatMut(view, PhantomData))
    }

    #[inline(always)]
    pub fn view(&self) -> Mat<'_, T> {
        self.0
    }

    #[inline(always)]
    pub fn block(&mut self, rows: Range<usize>, cols: Range<usize>) -> MatMut<'_, T> {
        MatMut(self.0.rows(rows).cols(cols), PhantomData)
    }

    #[inline(always)]
    pub fn rows(&mut self, range: Range<usize>) -> MatMut<'_, T> {
        MatMut(self.0.rows(range), PhantomData)
    }

    #[inline(always)]
    pub fn cols(&mut self, range: Range<usize>) -> MatMut<'_, T> {
        MatMut(self.0.cols(range), PhantomData)
    }

    #[inline(always)]
    pub fn row(&mut self, row: usize) -> &mut [T] {
        let start = self.0.rows(row..row + 1).data.cast_mut();
        // SAFETY: the row is within the shape, and `self` is its only borrower.
        unsafe { std::slice::from_raw_parts_mut(start, self.0.cols) }
    }

    /// Cuts off the first `count` rows, leaving the rest in `self`.
    pub fn take_rows(&mut self, count: usize) -> MatMut<'a, T> {
        let first = self.0.rows(0..count);
        self.0 = self.0.rows(count..self.0.rows);
        MatMut(first, PhantomData)
    }

    /// Cuts off the first `count` columns, leaving the rest in `self`.
    pub fn take_cols(&mut self, count: usize) -> MatMut<'a, T> {
        let first = self.0.cols(0..count);
        self.0 = self.0.cols(count..self.0.cols);
        MatMut(first, PhantomData)
    }

    #[inline(always)]
    pub fn copy_from(&mut self, source: Mat<T>) {
        assert_eq!(self.0.rows, source.rows);
        for row in 0..source.rows {
            self.row(row).copy_from_slice(source.row(row));
        }
    }
}

/// An owned matrix whose rows start on cache lines and are not a power of two apart, since
/// such rows would compete for the same cache sets.
pub(crate) struct Matrix {
    data: Aligned,
    rows: usize,
    cols: usize,
    stride: usize,
}

impl Matrix {
    pub fn zeros(rows: usize, cols: usize) -> Self {
        let lines = cols.div_ceil(LINE);
        let stride = LINE * if lines > 8 { lines | 1 } else { lines };
        Self { data: Aligned::zeros(rows * stride), rows, cols, stride }
    }

    pub fn view(&self) -> Mat<'_> {
        Mat::new(&self.data, self.rows, self.stride).cols(0..self.cols)
    }

    pub fn view_mut(&mut self) -> MatMut<'_> {
        MatMut::new(&mut self.data, self.rows, self.stride).take_cols(self.cols)
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[f32] {
        &self.data[row * self.stride..][..self.cols]
    }

    #[inline(always)]
    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.data[row * self.stride..][..self.cols]
    }
}

/// Floats in a cache line.
pub(super) const LINE: usize = 16;

/// Floats that start on a cache line.
#[derive(Default)]
pub(crate) struct Aligned {
    data: Vec<f32>,
    start: usize,
}

impl Aligned {
    pub fn zeros(len: usize) -> Self {
        let mut data = vec![0.0f32; len + LINE];
        let start = data.as_ptr().align_offset(LINE * size_of::<f32>()).min(LINE);
        data.truncate(start + len);
        Self { data, start }
    }

    pub fn copy_of(values: &[f32]) -> Self {
        let mut copy = Self::zeros(values.len());
        copy.copy_from_slice(values);
        copy
    }
}

impl Deref for Aligned {
    type Target = [f32];
    fn deref(&self) -> &[f32] {
        &self.data[self.start..]
    }
}

impl DerefMut for Aligned {
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.data[self.start..]
    }
}
