//! Runs the simulation on many seeds, or replays one: `simulate FIRST [COUNT]`.

fn main() {
    let numbers: Vec<u64> = std::env::args().skip(1).map(|number| number.parse().expect("FIRST [COUNT]")).collect();
    let (first, count) = (*numbers.first().unwrap_or(&0), *numbers.get(1).unwrap_or(&1));
    let completed = (first..first + count).filter(|&seed| {
        let ending = std::panic::catch_unwind(|| reknit_tests::sim::run_seed(seed));
        ending.unwrap_or_else(|_| panic!("seed {seed} failed")).complete
    });
    let completed = completed.count() as u64;
    println!(
        "{count} seeds passed: {completed} jobs completed, and {} lost every holder and said so",
        count - completed
    );
}
