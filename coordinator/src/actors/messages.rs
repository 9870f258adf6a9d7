//! How messages between actors are declared, and the one that several actors send.

use reknit_protocol::Term;

/// Declares the answer types of actix messages.
macro_rules! messages {
    ($($message:ty => $answer:ty),+ $(,)?) => {
        $(impl actix::Message for $message {
            type Result = $answer;
        })+
    };
}
pub(super) use messages;

/// The store has shown that this term is over.
pub struct Deposed(pub Term);

messages!(Deposed => ());
