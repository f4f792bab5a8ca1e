//! Storage for vectors of equal length, each aligned and padded to whole cache lines.

use std::ops::{Index, IndexMut, Range};

use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;

const VALUES_PER_LINE: usize = 8;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([f64; VALUES_PER_LINE]);

/// A growable list of vectors. Indexing gives a vector with its padding, so that kernels need no
/// loop for a remainder.
#[derive(Clone, Default)]
pub(crate) struct Vectors {
    lines: Vec<CacheLine>,
    width: usize,
    count: usize,
}

/// A borrowed range of consecutive vectors.
#[derive(Clone, Copy)]
pub(crate) struct VectorSlice<'a> {
    pub values: &'a [f64],
    pub width: usize,
    pub count: usize,
}

impl Vectors {
    pub fn zeros(count: usize, length: usize) -> Self {
        let mut vectors = Self::default();
        vectors.reset(count, length);
        vectors
    }

    /// Resets to `count` zero vectors, reusing the allocation.
    pub fn reset(&mut self, count: usize, length: usize) {
        self.width = length.max(1).next_multiple_of(VALUES_PER_LINE);
        self.count = count;
        self.lines.clear();
        self.lines.reserve(count * self.width / VALUES_PER_LINE);
        advise_huge_pages(self.lines.spare_capacity_mut());
        self.lines.resize(count * self.width / VALUES_PER_LINE, CacheLine::zeroed());
    }

    /// `write(index, vector)` fills in each vector. Large inputs are filled in parallel.
    pub fn from_fn(count: usize, length: usize, write: impl Fn(usize, &mut [f64]) + Sync) -> Self {
        const MIN_TASK_SIZE: usize = 50_000;
        let mut vectors = Self { count, ..Self::zeros(0, length) };
        let (width, lines) = (vectors.width, count * vectors.width / VALUES_PER_LINE);
        vectors.lines.reserve(lines);
        advise_huge_pages(vectors.lines.spare_capacity_mut());
        vectors.lines.par_extend(
            rayon::iter::repeat_n(CacheLine::zeroed(), lines).with_min_len(MIN_TASK_SIZE),
        );
        let chunks = bytemuck::cast_slice_mut(&mut vectors.lines).par_chunks_mut(width).enumerate();
        chunks
            .with_min_len(1 + MIN_TASK_SIZE / width)
            .for_each(|(index, vector)| write(index, vector));
        vectors
    }

    /// Appends zero vectors until there are at least `count`.
    #[inline(always)]
    pub fn grow(&mut self, count: usize) {
        if count > self.count {
            self.count = count;
            self.lines.resize(count * self.width / VALUES_PER_LINE, CacheLine::zeroed());
        }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// The padded length of each vector.
    pub fn width(&self) -> usize {
        self.width
    }

    #[inline(always)]
    pub fn slice(&self, range: Range<usize>) -> VectorSlice<'_> {
        let values: &[f64] = bytemuck::cast_slice(&self.lines);
        let (width, count) = (self.width, range.len());
        VectorSlice { values: &values[range.start * width..range.end * width], width, count }
    }

    /// The vectors before `index`, and the `N` vectors from there on for writing.
    #[inline(always)]
    pub fn split<const N: usize>(&mut self, index: usize) -> (VectorSlice<'_>, [&mut [f64]; N]) {
        self.grow(index + N);
        let width = self.width;
        let values: &mut [f64] = bytemuck::cast_slice_mut(&mut self.lines);
        let (before, mut rest) = values.split_at_mut(index * width);
        let targets = std::array::from_fn(|_| rest.split_off_mut(..width).expect("just grown"));
        (VectorSlice { values: before, width, count: index }, targets)
    }

    pub fn swap(&mut self, first: usize, second: usize) {
        let lines = self.width / VALUES_PER_LINE;
        for line in 0..lines {
            self.lines.swap(first * lines + line, second * lines + line);
        }
    }
}

/// Page faults on new memory cost more than filling it, unless the pages are huge. NumPy gives the
/// same advice to the kernel.
#[inline(always)]
fn advise_huge_pages<T>(_memory: &mut [T]) {
    #[cfg(target_os = "linux")]
    if size_of_val(_memory) >= 4 << 20 {
        let skipped = _memory.as_ptr().cast::<u8>().align_offset(1 << 16);
        // SAFETY: the range lies within the slice, and the advice leaves its contents alone.
        unsafe {
            let start = _memory.as_mut_ptr().cast::<u8>().add(skipped);
            libc::madvise(start.cast(), size_of_val(_memory) - skipped, libc::MADV_HUGEPAGE);
        }
    }
}

impl Index<usize> for Vectors {
    type Output = [f64];

    #[inline(always)]
    fn index(&self, index: usize) -> &[f64] {
        &bytemuck::cast_slice(&self.lines)[index * self.width..][..self.width]
    }
}

impl IndexMut<usize> for Vectors {
    #[inline(always)]
    fn index_mut(&mut self, index: usize) -> &mut [f64] {
        &mut bytemuck::cast_slice_mut(&mut self.lines)[index * self.width..][..self.width]
    }
}

impl<'a> VectorSlice<'a> {
    #[inline(always)]
    pub fn prefix(self, count: usize) -> Self {
        Self { values: &self.values[..count * self.width], count, ..self }
    }

    #[inline(always)]
    pub fn get(self, index: usize) -> &'a [f64] {
        &self.values[index * self.width..][..self.width]
    }
}
