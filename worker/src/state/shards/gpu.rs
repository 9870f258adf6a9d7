//! Passing many buffers on a GPU between members, a bounded number of bytes at a time.

use reknit_collectives::{self as collectives, Call, DeviceBuffer};

/// What one launch moves at most. Buffers that are not aligned are staged for that long.
const ROUND_BYTES: usize = 256 << 20;
const ROUND_BUFFERS: usize = 512;

/// This member's part in the passing of one buffer.
pub(super) enum Role<'a> {
    Send(DeviceBuffer, &'a [usize]),
    Receive(DeviceBuffer, usize),
    None,
}

/// All members list the same buffers in the same order, each with its length, so that their rounds are the same.
pub(super) fn pass<'a>(
    call: &mut Call<'_>,
    buffers: impl IntoIterator<Item = (usize, Role<'a>)>,
) -> collectives::Result<()> {
    let mut buffers = buffers.into_iter().filter(|(len, _)| *len > 0).peekable();
    while buffers.peek().is_some() {
        let (mut sends, mut receives, mut bytes, mut count) = (Vec::new(), Vec::new(), 0, 0);
        while let Some((len, role)) = buffers.next_if(|_| bytes < ROUND_BYTES && count < ROUND_BUFFERS) {
            (bytes, count) = (bytes + len, count + 1);
            match role {
                Role::Send(buffer, ranks) => sends.push((buffer, ranks)),
                Role::Receive(buffer, rank) => receives.push((buffer, rank)),
                Role::None => {}
            }
        }
        let launched = call.pass_buffers(&sends, &receives);
        call.complete(launched)?;
    }
    Ok(())
}
