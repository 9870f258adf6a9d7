//! Numbers for names that must differ between processes, forked ones too.

pub(crate) fn random() -> u64 {
    let mut bytes = [0; 8];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty()).expect("the system gives random bytes");
    u64::from_le_bytes(bytes)
}
