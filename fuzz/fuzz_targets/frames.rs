#![no_main]

libfuzzer_sys::fuzz_target!(init: reknit_fuzz::write_seeds("frames"), |bytes: &[u8]| reknit_fuzz::frames(bytes));
