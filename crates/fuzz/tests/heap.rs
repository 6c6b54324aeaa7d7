//! The bound on what one case may hold.

use std::hint::black_box;

use proptest::strategy::Just;

fn hold(bytes: usize) {
    drop(black_box(vec![1u8; bytes]));
}

#[test]
#[should_panic(expected = "it held")]
fn a_target_may_not_hold_over_8_mib() {
    hibernal_fuzz::run(1, Just(9 << 20), hold);
}

#[test]
fn a_target_may_have_a_bound_of_its_own() {
    hibernal_fuzz::run_within(10 << 20, 1, Just(9 << 20), hold);
}
