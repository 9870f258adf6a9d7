#![no_main]

libfuzzer_sys::fuzz_target!(init: reknit_fuzz::write_seeds("descriptors"), |bytes: &[u8]| reknit_fuzz::descriptors(bytes));
