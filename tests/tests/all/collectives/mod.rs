//! The collectives, through the public API.

mod broadcasts;
mod cases;
mod churn;
mod hosts;
mod layouts;
mod loans;
mod planned;
mod properties;
mod shapes;
mod sums;

use reknit_worker::{Element, Error, Reply, Tensor};

fn tensor<T: Element>(shape: &[usize], value: impl Fn(usize) -> T) -> Tensor<'static> {
    Tensor::from_vec((0..shape.iter().product()).map(value).collect(), shape).unwrap()
}

/// A tensor whose elements say which rank made it.
fn marked(rank: usize, shape: &[usize]) -> Tensor<'static> {
    tensor(shape, |index| (rank * 1_000_000 + index) as f32)
}

#[track_caller]
fn value<T>(reply: Reply<T>) -> T {
    reply.unwrap().expect("this worker is a member").value
}

#[track_caller]
fn mismatch<T>(reply: Reply<T>) -> String {
    match reply {
        Err(Error::Mismatch(text)) => text,
        other => panic!("expected a mismatch, not {:?}", other.map(|outcome| outcome.is_some())),
    }
}

#[track_caller]
fn assert_says(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "{text:?} lacks some of {parts:?}");
}
