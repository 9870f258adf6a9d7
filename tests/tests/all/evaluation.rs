//! `map` and `once` from Rust. The Python tests cover them under churn, and compare COCO mAP with pycocotools.

use reknit_tests::Threads;
use reknit_worker::{Map, Tensor};

#[test]
fn a_map_goes_on_without_a_worker_that_fails_and_once_moves_on_from_one() {
    let outcomes = Threads::default().run(3, |number, job| {
        let mut offset = vec![100 + number as u64];
        let results = job.map(Map::over(10).batch(3), &mut offset, |offset, samples| match number {
            1 => Err("broken".into()),
            _ => Ok(Tensor::from(samples.map(|sample| sample + offset[0]).collect::<Vec<_>>()).into()),
        });
        let values = |results: Vec<_>| -> Vec<Vec<u64>> {
            results
                .into_iter()
                .map(|result: reknit_worker::Nested<Tensor>| result.into_tensor().unwrap().to_vec().unwrap())
                .collect()
        };
        let once = job.once(|| if number == 0 { Err("full".into()) } else { Ok(number) });
        (results.map(|results| values(results.unwrap())).map_err(|error| error.to_string()), once.ok())
    });
    let all = Ok(vec![vec![100, 101, 102], vec![103, 104, 105], vec![106, 107, 108], vec![109]]);
    assert_eq!(outcomes, [(all.clone(), None), (Err("broken".into()), Some(Some(1))), (all, Some(None))]);
}
