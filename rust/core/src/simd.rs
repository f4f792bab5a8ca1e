//! Vector instructions, chosen at run time, behind ordinary arithmetic operators.
//!
//! A kernel is written once, generic over [`Simd`] and marked `#[inline(always)]`, and is entered
//! through `vectorized!`, which compiles it for every instruction set of the target.

use std::ops::{Add, Div, Mul, Sub};
use std::sync::LazyLock;

use bytemuck::Pod;
use pulp::Arch;
pub(crate) use pulp::Simd;

/// The instruction sets that this processor can run, fastest first.
pub(crate) fn detect_instruction_sets() -> Vec<(&'static str, Arch)> {
    let candidates = [
        #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
        pulp::x86::V4::try_new().map(|simd| ("avx512", Arch::V4(simd))),
        #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
        pulp::x86::V3::try_new().map(|simd| ("avx2", Arch::V3(simd))),
        #[cfg(target_arch = "aarch64")]
        pulp::aarch64::Neon::try_new().map(|simd| ("neon", Arch::Neon(simd))),
        Some(("scalar", Arch::Scalar)),
    ];
    candidates.into_iter().flatten().collect()
}

pub(crate) static SELECTED_INSTRUCTION_SET: LazyLock<(&'static str, Arch)> = LazyLock::new(|| {
    let sets = detect_instruction_sets();
    let requested = std::env::var("OPTREG_SIMD").unwrap_or_default();
    *sets.iter().find(|set| set.0 == requested).unwrap_or(&sets[0])
});

/// Names of the instruction sets that this processor can run, fastest first.
pub fn list_instruction_sets() -> Vec<&'static str> {
    detect_instruction_sets().into_iter().map(|set| set.0).collect()
}

/// The instruction set in use: the one named by `OPTREG_SIMD` if available, else the fastest.
pub fn instruction_set() -> &'static str {
    SELECTED_INSTRUCTION_SET.0
}

/// Evaluates `body` with `simd` bound to the chosen instruction set, or to a given one.
macro_rules! vectorized {
    (|$simd:ident| $body:expr) => {
        vectorized!($crate::simd::SELECTED_INSTRUCTION_SET.1, |$simd| $body)
    };
    ($arch:expr, |$simd:ident| $body:expr) => {
        match $arch {
            #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
            pulp::Arch::V4($simd) => vectorized!(@enter $simd, $body),
            #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
            pulp::Arch::V3($simd) => vectorized!(@enter $simd, $body),
            #[cfg(target_arch = "aarch64")]
            pulp::Arch::Neon($simd) => vectorized!(@enter $simd, $body),
            _ => {
                let $simd = pulp::Scalar::new();
                vectorized!(@enter $simd, $body)
            }
        }
    };
    (@enter $simd:ident, $body:expr) => {
        $crate::simd::enter($simd, #[inline(always)] || $body)
    };
}

/// The explicit `FnOnce` matters: any other closure is called through a shim that the compiler may
/// not inline, and then every instruction in it becomes a function call, fifty times slower.
#[inline(always)]
pub(crate) fn enter<S: Simd, T>(simd: S, body: impl FnOnce() -> T) -> T {
    simd.vectorize(body)
}

/// `f64`, or `f32` where a register of twice as many numbers justifies the lower precision.
pub(crate) trait Precision: Pod {
    type Register<S: Simd>: Copy;
    /// The largest relative error of one operation.
    const UNIT_ROUNDOFF: f64;

    fn from_f64(value: f64) -> Self;
    fn splat<S: Simd>(simd: S, value: f64) -> Lanes<S, Self>;
    fn add<S: Simd>(a: Lanes<S, Self>, b: Lanes<S, Self>) -> Lanes<S, Self>;
    fn sub<S: Simd>(a: Lanes<S, Self>, b: Lanes<S, Self>) -> Lanes<S, Self>;
    fn mul<S: Simd>(a: Lanes<S, Self>, b: Lanes<S, Self>) -> Lanes<S, Self>;
    fn div<S: Simd>(a: Lanes<S, Self>, b: Lanes<S, Self>) -> Lanes<S, Self>;
    fn add_product<S: Simd>(operands: [Lanes<S, Self>; 3]) -> Lanes<S, Self>;
    fn sub_product<S: Simd>(operands: [Lanes<S, Self>; 3]) -> Lanes<S, Self>;
    fn sum<S: Simd>(values: Lanes<S, Self>) -> f64;
}

macro_rules! precision {
    ($type:ty, $register:ident, $splat:ident, $sum:ident; $($binary:ident = $two:ident),*;
     $($fused:ident = $three:ident),*) => {
        impl Precision for $type {
            type Register<S: Simd> = S::$register;
            const UNIT_ROUNDOFF: f64 = <$type>::EPSILON as f64 / 2.0;

            #[inline(always)]
            fn from_f64(value: f64) -> Self {
                value as Self
            }

            #[inline(always)]
            fn splat<S: Simd>(simd: S, value: f64) -> Lanes<S, Self> {
                Lanes(simd.$splat(value as Self), simd)
            }

            #[inline(always)]
            fn sum<S: Simd>(values: Lanes<S, Self>) -> f64 {
                values.1.$sum(values.0) as f64
            }

            $(#[inline(always)]
            fn $binary<S: Simd>(a: Lanes<S, Self>, b: Lanes<S, Self>) -> Lanes<S, Self> {
                Lanes(a.1.$two(a.0, b.0), a.1)
            })*

            $(#[inline(always)]
            fn $fused<S: Simd>([start, a, b]: [Lanes<S, Self>; 3]) -> Lanes<S, Self> {
                Lanes(a.1.$three(a.0, b.0, start.0), a.1)
            })*
        }
    };
}

precision!(f64, f64s, splat_f64s, reduce_sum_f64s;
    add = add_f64s, sub = sub_f64s, mul = mul_f64s, div = div_f64s;
    add_product = mul_add_e_f64s, sub_product = negate_mul_add_e_f64s);
precision!(f32, f32s, splat_f32s, reduce_sum_f32s;
    add = add_f32s, sub = sub_f32s, mul = mul_f32s, div = div_f32s;
    add_product = mul_add_e_f32s, sub_product = negate_mul_add_e_f32s);

/// One register of numbers.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Lanes<S: Simd, P: Precision = f64>(P::Register<S>, S);

#[inline(always)]
pub(crate) fn splat<S: Simd>(simd: S, value: f64) -> Lanes<S> {
    f64::splat(simd, value)
}

/// Views the whole registers at the start of `values`.
#[inline(always)]
pub(crate) fn as_lanes<S: Simd, P: Precision>(_: S, values: &[P]) -> &[Lanes<S, P>] {
    // SAFETY: see `count_registers`.
    unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), count_registers::<S, P>(values)) }
}

#[inline(always)]
pub(crate) fn as_lanes_mut<S: Simd, P: Precision>(_: S, values: &mut [P]) -> &mut [Lanes<S, P>] {
    let count = count_registers::<S, P>(values);
    // SAFETY: see `count_registers`.
    unsafe { std::slice::from_raw_parts_mut(values.as_mut_ptr().cast(), count) }
}

/// `Lanes` are plain numbers, aligned as one is, and a zero-sized token, which the caller holds.
#[inline(always)]
fn count_registers<S: Simd, P: Precision>(values: &[P]) -> usize {
    const { assert!(size_of::<S>() == 0 && align_of::<Lanes<S, P>>() == align_of::<P>()) };
    size_of_val(values) / size_of::<Lanes<S, P>>()
}

impl<S: Simd, P: Precision> Lanes<S, P> {
    /// `self + a * b`
    #[inline(always)]
    pub fn add_product(self, a: Self, b: Self) -> Self {
        P::add_product([self, a, b])
    }

    /// `self - a * b`
    #[inline(always)]
    pub fn sub_product(self, a: Self, b: Self) -> Self {
        P::sub_product([self, a, b])
    }

    #[inline(always)]
    pub fn sum(self) -> f64 {
        P::sum(self)
    }
}

impl<S: Simd> Lanes<S> {
    /// The larger value in each lane; where `other` is NaN, `self`.
    #[inline(always)]
    pub fn max(self, other: Self) -> Self {
        let simd = self.1;
        Self(simd.select_f64s(simd.greater_than_f64s(other.0, self.0), other.0, self.0), simd)
    }

    /// The smaller value in each lane; where `other` is NaN, `self`.
    #[inline(always)]
    pub fn min(self, other: Self) -> Self {
        let simd = self.1;
        Self(simd.select_f64s(simd.less_than_f64s(other.0, self.0), other.0, self.0), simd)
    }

    /// `self` in the lanes where `mask` is 0, and 0 in the others.
    #[inline(always)]
    pub fn keep_where_zero(self, mask: Self) -> Self {
        let (simd, zero) = (self.1, self.1.splat_f64s(0.0));
        Self(simd.select_f64s(simd.equal_f64s(mask.0, zero), self.0, zero), simd)
    }

    /// A bit for each lane in which `self >= other`. NaN gives no bit.
    #[inline(always)]
    pub fn mask_ge(self, other: Self) -> u32 {
        let mask = self.1.greater_than_or_equal_f64s(self.0, other.0);
        let bytes = bytemuck::bytes_of(&mask);
        if let [bits] = bytes {
            return u32::from(*bits);
        }
        // Without mask registers, a comparison fills each lane with its answer.
        let mut bits = 0;
        for lane in 0..S::F64_LANES {
            bits |= u32::from(bytes[8 * lane + 7] >> 7) << lane;
        }
        bits
    }

    #[inline(always)]
    pub fn reduce_max(self) -> f64 {
        self.1.reduce_max_f64s(self.0)
    }
}

macro_rules! operator {
    ($operator:ident, $method:ident) => {
        impl<S: Simd, P: Precision> $operator for Lanes<S, P> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                P::$method(self, other)
            }
        }
    };
}

operator!(Add, add);
operator!(Sub, sub);
operator!(Mul, mul);
operator!(Div, div);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comparisons_ignore_nan_on_every_instruction_set() {
        let values = [1.0, f64::NAN, 3.0, -1.0, f64::NAN, 2.0, 0.0, 5.0];
        for (name, arch) in detect_instruction_sets() {
            let (count, largest, smallest) = vectorized!(arch, |simd| {
                let (mut count, mut high, mut low) = (0, splat(simd, 0.5), splat(simd, 0.5));
                for &register in as_lanes(simd, &values) {
                    count += register.mask_ge(splat(simd, 2.0)).count_ones();
                    high = high.max(register);
                    low = low.min(register);
                }
                (count, high.reduce_max(), -(splat(simd, 0.0) - low).reduce_max())
            });
            assert_eq!((count, largest, smallest), (3, 5.0, -1.0), "{name}");
        }
    }
}
