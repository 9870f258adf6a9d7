//! Element-wise reductions, written so that the compiler vectorises them, with AVX2 where the CPU has it.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use num_complex::Complex;
use reknit_protocol::DType;

use crate::{Op, Reduction};

/// Elements that are worked on at a time, so that partial results stay in the first-level cache.
const TILE: usize = 2048;

/// Reduces `terms` into `out`, which is the first term itself if `in_place`. All are aligned and of one size, and the
/// op suits the dtype. The terms of a fixed order come rank by rank.
pub(crate) fn fold(out: &mut [u8], in_place: bool, terms: &[&[u8]], reduction: Reduction<'_>) {
    let arranged = reduction.order.map(|order| order.arrange(terms));
    let (terms, merges) = (arranged.as_deref().unwrap_or(terms), reduction.order.map(|order| order.merges()));
    let contributors = Some(terms.len() + usize::from(in_place));
    run(Work { out, in_place, partial: None, terms, merges, contributors }, reduction);
}

/// One part of a reduction without a fixed order: it reduces the `partial` result of the parts before, and `terms`.
///
/// The last part is given the number of `contributors` to all parts, and writes the result. The others write a partial
/// result, which is [`widening`] times as long.
pub(crate) fn fold_part(
    out: &mut [u8],
    partial: Option<&[u8]>,
    terms: &[&[u8]],
    contributors: Option<usize>,
    reduction: Reduction<'_>,
) {
    run(Work { out, in_place: false, partial, terms, merges: None, contributors }, reduction);
}

/// How many times wider than an element the type is in which a reduction accumulates.
pub(crate) fn widening(Reduction { dtype, op, .. }: Reduction<'_>) -> usize {
    use DType::*;
    match (dtype, op) {
        (F16 | BF16, _) => size_of::<f32>() / dtype.size(),
        (I8 | I16 | I32 | I64 | U8 | U16 | U32 | U64, Op::Avg) => size_of::<i128>() / dtype.size(),
        _ => 1,
    }
}

#[allow(unsafe_code)]
fn run(work: Work<'_>, reduction: Reduction<'_>) {
    if work.out.is_empty() {
        return;
    }
    #[cfg(target_arch = "x86_64")]
    if std::arch::is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2(work: Work<'_>, reduction: Reduction<'_>) {
            work.dispatch(reduction);
        }
        // SAFETY: the CPU has just been found to have AVX2.
        return unsafe { with_avx2(work, reduction) };
    }
    work.dispatch(reduction);
}

/// A type that arithmetic is done in.
trait Number: Pod {
    fn add(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    fn over(self, count: usize) -> Self;
}

macro_rules! numbers {
    ($add:expr, $mul:expr, $($type:ty: $divisor:ty),+) => {
        $(impl Number for $type {
            #[inline(always)]
            fn add(self, other: Self) -> Self {
                $add(self, other)
            }

            #[inline(always)]
            fn mul(self, other: Self) -> Self {
                $mul(self, other)
            }

            #[inline(always)]
            fn over(self, count: usize) -> Self {
                self / count as $divisor
            }
        })+
    };
}
numbers!(std::ops::Add::add, std::ops::Mul::mul, f32: f32, f64: f64, Complex<f32>: f32, Complex<f64>: f64);
numbers!(Self::wrapping_add, Self::wrapping_mul, i8: i8, i16: i16, i32: i32, i64: i64, i128: i128, u8: u8);
numbers!(Self::wrapping_add, Self::wrapping_mul, u16: u16, u32: u32, u64: u64);

/// A type whose values are converted to `W` for arithmetic.
trait Widens<W>: Pod {
    fn widen(from: &[Self], to: &mut [W]);
    fn narrow(from: &[W], to: &mut [Self]);
}

macro_rules! widens {
    ($($type:ty => $wide:ty),+; |$a:ident, $b:ident| $widen:expr, $narrow:expr) => {
        $(impl Widens<$wide> for $type {
            #[inline(always)]
            fn widen($a: &[Self], $b: &mut [$wide]) {
                $widen
            }

            #[inline(always)]
            fn narrow($a: &[$wide], $b: &mut [Self]) {
                $narrow
            }
        })+
    };
}
widens!(f16 => f32; |from, to| from.convert_to_f32_slice(to), to.convert_from_f32_slice(from));
widens!(bf16 => f32; |from, to| map(from, to, |x| f32::from_bits(u32::from(x.to_bits()) << 16)), map(from, to, bf16::from_f32));
widens!(i8 => i128, i16 => i128, i32 => i128, i64 => i128, u8 => i128, u16 => i128, u32 => i128, u64 => i128; |from, to| map(from, to, i128::from), map(from, to, |x| x as Self));
widens!(f32 => f32, f64 => f64; |from, to| to.copy_from_slice(from), to.copy_from_slice(from));

#[inline(always)]
fn map<A: Copy, B>(from: &[A], to: &mut [B], convert: impl Fn(A) -> B) {
    to.iter_mut().zip(from).for_each(|(to, &from)| *to = convert(from));
}

#[inline(always)]
fn combine<T: Copy>(into: &mut [T], with: &[T], op: impl Fn(T, T) -> T) {
    into.iter_mut().zip(with).for_each(|(into, &with)| *into = op(*into, with));
}

/// `a` if it is NaN or the smaller; otherwise `b`, which covers `b` being NaN.
#[inline(always)]
fn min<T: PartialOrd>(a: T, b: T) -> T {
    if (a < b) | a.partial_cmp(&a).is_none() { a } else { b }
}

#[inline(always)]
fn max<T: PartialOrd>(a: T, b: T) -> T {
    if (a > b) | a.partial_cmp(&a).is_none() { a } else { b }
}

struct Work<'a> {
    out: &'a mut [u8],
    in_place: bool,
    partial: Option<&'a [u8]>,
    terms: &'a [&'a [u8]],
    merges: Option<&'a [u8]>,
    /// `None` if `out` is to be a partial result.
    contributors: Option<usize>,
}

impl Work<'_> {
    #[inline(always)]
    fn dispatch(self, Reduction { dtype, op, .. }: Reduction<'_>) {
        let divisor = self.contributors.filter(|_| op == Op::Avg);
        macro_rules! by_op {
            ($method:ident::<$($type:ty),+>) => {
                match op {
                    Op::Sum | Op::Avg => self.$method::<$($type),+>(Number::add, divisor),
                    Op::Prod => self.$method::<$($type),+>(Number::mul, None),
                    Op::Min => self.$method::<$($type),+>(min, None),
                    Op::Max => self.$method::<$($type),+>(max, None),
                }
            };
        }
        match (dtype, op) {
            (DType::F32, _) if self.merges.is_some() => self.staged::<f32, f32>(Number::add, None),
            (DType::F64, _) if self.merges.is_some() => self.staged::<f64, f64>(Number::add, None),
            (DType::F16, _) => by_op!(staged::<f16, f32>),
            (DType::BF16, _) => by_op!(staged::<bf16, f32>),
            (DType::F32, _) => by_op!(direct::<f32>),
            (DType::F64, _) => by_op!(direct::<f64>),
            // The average of integers always fits, though their sum may not.
            (DType::I8, Op::Avg) => self.staged::<i8, i128>(Number::add, divisor),
            (DType::I16, Op::Avg) => self.staged::<i16, i128>(Number::add, divisor),
            (DType::I32, Op::Avg) => self.staged::<i32, i128>(Number::add, divisor),
            (DType::I64, Op::Avg) => self.staged::<i64, i128>(Number::add, divisor),
            (DType::U8, Op::Avg) => self.staged::<u8, i128>(Number::add, divisor),
            (DType::U16, Op::Avg) => self.staged::<u16, i128>(Number::add, divisor),
            (DType::U32, Op::Avg) => self.staged::<u32, i128>(Number::add, divisor),
            (DType::U64, Op::Avg) => self.staged::<u64, i128>(Number::add, divisor),
            (DType::I8, _) => by_op!(direct::<i8>),
            (DType::I16, _) => by_op!(direct::<i16>),
            (DType::I32, _) => by_op!(direct::<i32>),
            (DType::I64, _) => by_op!(direct::<i64>),
            (DType::U8, _) => by_op!(direct::<u8>),
            (DType::U16, _) => by_op!(direct::<u16>),
            (DType::U32, _) => by_op!(direct::<u32>),
            (DType::U64, _) => by_op!(direct::<u64>),
            (DType::Bool, Op::Sum | Op::Max) => self.direct::<u8>(|a, b| u8::from(a | b != 0), None),
            (DType::Bool, _) => self.direct::<u8>(|a, b| u8::from((a != 0) & (b != 0)), None),
            (DType::Complex64, Op::Prod) => self.direct::<Complex<f32>>(Number::mul, None),
            (DType::Complex64, _) => self.direct::<Complex<f32>>(Number::add, divisor),
            (DType::Complex128, Op::Prod) => self.direct::<Complex<f64>>(Number::mul, None),
            (DType::Complex128, _) => self.direct::<Complex<f64>>(Number::add, divisor),
            _ => unreachable!("{op} of {dtype} is refused before any data moves"),
        }
    }

    /// Accumulates in the output itself, from left to right.
    #[inline(always)]
    fn direct<T: Number>(self, op: impl Fn(T, T) -> T + Copy, divisor: Option<usize>) {
        for (index, out) in cast_slice_mut::<u8, T>(self.out).chunks_mut(TILE).enumerate() {
            let len = out.len();
            let terms = self.partial.iter().chain(self.terms);
            let mut terms = terms.map(|term| &cast_slice::<u8, T>(term)[index * TILE..][..len]);
            if !self.in_place {
                match (terms.next(), terms.next()) {
                    (Some(a), Some(b)) => out.iter_mut().zip(a).zip(b).for_each(|((out, &a), &b)| *out = op(a, b)),
                    (only, _) => out.copy_from_slice(only.expect("a reduction has a term")),
                }
            }
            for term in terms {
                combine(out, term, op);
            }
            if let Some(divisor) = divisor {
                out.iter_mut().for_each(|sum| *sum = sum.over(divisor));
            }
        }
    }

    /// Accumulates on a stack of `W`s: from left to right, or in the order that `merges` gives.
    #[inline(always)]
    fn staged<T: Widens<W>, W: Number>(self, op: impl Fn(W, W) -> W + Copy, divisor: Option<usize>) {
        let mut stack: Vec<W> = Vec::new();
        let width = if self.contributors.is_some() { size_of::<T>() } else { size_of::<W>() };
        for (index, out) in self.out.chunks_mut(TILE * width).enumerate() {
            let len = out.len() / width;
            let terms = self.terms.iter().map(|term| &cast_slice::<u8, T>(term)[index * TILE..][..len]);
            let mut top = 0;
            if let Some(partial) = self.partial {
                stack.clear();
                stack.extend_from_slice(&cast_slice::<u8, W>(partial)[index * TILE..][..len]);
                top = len;
            }
            for (number, term) in self.in_place.then(|| cast_slice(out)).into_iter().chain(terms).enumerate() {
                if stack.len() < top + len {
                    stack.resize(top + len, W::zeroed());
                }
                T::widen(term, &mut stack[top..top + len]);
                for _ in 0..self.merges.map_or(u8::from(top > 0), |merges| merges[number]) {
                    let (left, right) = stack[top - len..top + len].split_at_mut(len);
                    combine(left, right, op);
                    top -= len;
                }
                top += len;
            }
            if let Some(divisor) = divisor {
                stack[..len].iter_mut().for_each(|sum| *sum = sum.over(divisor));
            }
            match self.contributors {
                Some(_) => T::narrow(&stack[..len], cast_slice_mut(out)),
                None => out.copy_from_slice(cast_slice(&stack[..len])),
            }
        }
    }
}
