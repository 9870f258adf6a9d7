//! Actors whose handlers block. Each handles its messages one at a time, in the order in which they were sent.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use reknit_collectives::catch_panic;

use super::supervisor::{Supervised, Supervisor};

pub(crate) trait Actor: Send + 'static {
    /// How an error message calls it.
    const NAME: &'static str;

    /// A message may be dropped unhandled, so one that somebody waits for must answer when it is dropped.
    type Message: Send;

    fn handle(&mut self, message: Self::Message);
}

/// Where an actor's messages are sent. The actor ends when this is gone and it has handled them all.
pub(crate) struct Address<A: Actor> {
    mailbox: Arc<Mailbox<A>>,
    supervisor: Arc<Supervisor>,
}

struct Mailbox<A: Actor> {
    actor: Mutex<A>,
    queue: Mutex<Queue<A::Message>>,
}

struct Queue<M> {
    messages: VecDeque<M>,
    /// Whether the actor has a thread, or waits for one.
    is_scheduled: bool,
}

impl<A: Actor> Address<A> {
    pub fn new(actor: A, supervisor: Arc<Supervisor>) -> Address<A> {
        let queue = Mutex::new(Queue { messages: VecDeque::new(), is_scheduled: false });
        Address { mailbox: Arc::new(Mailbox { actor: Mutex::new(actor), queue }), supervisor }
    }

    pub fn send(&self, message: A::Message) {
        let mut queue = self.mailbox.queue.lock();
        queue.messages.push_back(message);
        if !std::mem::replace(&mut queue.is_scheduled, true) {
            drop(queue);
            self.supervisor.schedule(self.mailbox.clone());
        }
    }
}

impl<A: Actor> Mailbox<A> {
    fn pop(&self) -> Option<A::Message> {
        let mut queue = self.queue.lock();
        queue.is_scheduled = !queue.messages.is_empty();
        queue.messages.pop_front()
    }
}

impl<A: Actor> Supervised for Mailbox<A> {
    fn handle_messages(&self, on_panic: &dyn Fn(String)) {
        while let Some(message) = self.pop() {
            catch_panic(A::NAME, || self.actor.lock().handle(message)).unwrap_or_else(on_panic);
        }
    }

    fn drop_messages(&self) {
        std::iter::from_fn(|| self.pop()).for_each(drop);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::error::Error;

    struct Adder {
        sum: u32,
        sums: mpsc::Sender<u32>,
    }

    enum Order {
        Add(u32),
        Panic,
    }

    impl Actor for Adder {
        const NAME: &'static str = "the adder";
        type Message = Order;

        fn handle(&mut self, order: Order) {
            match order {
                Order::Add(term) => {
                    self.sum += term;
                    self.sums.send(self.sum).unwrap();
                }
                Order::Panic => panic!("on purpose"),
            }
        }
    }

    fn adder() -> (Address<Adder>, mpsc::Receiver<u32>, mpsc::Receiver<Error>) {
        let ((sums, results), (failure, failures)) = (mpsc::channel(), mpsc::channel());
        let supervisor = Supervisor::new("adder", "sums", None, move |error| failure.send(error).unwrap());
        (Address::new(Adder { sum: 0, sums }, supervisor), results, failures)
    }

    #[test]
    fn a_panic_goes_to_the_supervisor_and_later_messages_are_still_handled() {
        let (adder, sums, failures) = adder();
        [Order::Add(1), Order::Panic, Order::Add(2)].into_iter().for_each(|order| adder.send(order));
        drop(adder);
        assert_eq!(sums.iter().collect::<Vec<_>>(), [1, 3]);
        assert_eq!(failures.try_recv(), Ok(Error::System("the adder has panicked: on purpose".into())));
    }
}
