"""A few dozen of the random programs. `random_programs.py` runs any number."""

from collections import Counter

from random_programs import check


def test_random_programs_end_with_their_undisturbed_state_or_a_refusal():
    outcomes = [check(seed) for seed in range(60)]
    assert Counter(outcome for outcome, _ in outcomes)["same"] > 45 and sum(faults for _, faults in outcomes) > 100
